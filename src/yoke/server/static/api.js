// Calls to the server. The key is kept only as long as the tab.

export class Unauthorized extends Error {}

export const hasKey = () => sessionStorage.getItem("key") !== null;

/** A header holds bytes, so the key is kept as its UTF-8. */
export const setKey = (key) => sessionStorage.setItem("key", String.fromCharCode(...new TextEncoder().encode(key)));

export async function call(path, options = {}) {
  const headers = { "content-type": "application/json" };
  if (hasKey()) headers.authorization = `Bearer ${sessionStorage.getItem("key")}`;
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's own errors are not JSON
  const Kind = response.status === 401 ? Unauthorized : Error;
  throw new Kind(body?.error?.message ?? `The server answered ${response.status}.`);
}

/** The chunks of a streamed completion. */
export async function* stream(path, body, signal) {
  const options = { stream: true, stream_options: { include_usage: true } };
  const response = await call(path, { method: "POST", body: JSON.stringify({ ...body, ...options }), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
