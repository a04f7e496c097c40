// Asks for the server's status once a second, and for the key if the server wants one.

import { Unauthorized, call, hasKey, setKey } from "./api.js";
import { showChat, startChat } from "./chat.js";
import { byId, showHealth } from "./dom.js";
import { showPlots, startPlots } from "./plots.js";
import { showRanks } from "./ranks.js";

const pause = () => new Promise((resolve) => setTimeout(resolve, 1000));

async function refresh() {
  try {
    const status = await (await call("status", { signal: AbortSignal.timeout(10000) })).json();
    document.title = `${status.model} · Yoke`;
    byId("model").textContent = status.model;
    showHealth(byId("health"), status.health);
    for (const show of [showChat, showPlots, showRanks]) show(status);
    await pause();
  } catch (failure) {
    const locked = failure instanceof Unauthorized;
    showHealth(byId("health"), locked ? "locked" : "unreachable");
    await (locked ? askForKey() : pause());
  }
}

async function askForKey() {
  const [form, key] = ["key-form", "key"].map(byId);
  byId("key-error").textContent = hasKey() ? "The server refused that key." : "";
  form.hidden = false;
  key.focus();
  const event = await new Promise((resolve) => form.addEventListener("submit", resolve, { once: true }));
  event.preventDefault();
  setKey(key.value.trim());
  form.reset();
  form.hidden = true;
}

startChat();
startPlots();
for (;;) await refresh();
