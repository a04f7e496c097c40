// The conversation. What the model writes only ever becomes text nodes.

import { stream } from "./api.js";
import { byId, figure, plural, stamp } from "./dom.js";

const [log, composer, prompt] = ["messages", "composer", "prompt"].map(byId);

let history = [];
let templated = true; // false for a base model, which continues each message by itself
let running = null; // the AbortController of the reply under way

export function startChat() {
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running && prompt.value.trim()) send(prompt.value);
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", () => {
    running?.abort();
    history = [];
    log.replaceChildren();
  });
}

export function showChat(status) {
  templated = status.chat;
  byId("welcome").textContent = templated
    ? `Say something to ${status.model}.`
    : `${status.model} has no chat template, so it will continue whatever you write.`;
}

async function send(content) {
  const conversation = history; // Clear may replace it meanwhile
  const question = { role: "user", content };
  const turn = stamp("turn", { ".question": content });
  const [answer, error, note] = [".answer", ".error", ".note"].map((part) => turn.querySelector(part));
  prompt.value = "";
  log.append(turn);
  log.scrollTop = log.scrollHeight;
  setRunning(new AbortController(), turn);
  try {
    const summary = await receive(turn, request([...conversation, question]));
    following(() => (note.textContent = summary));
  } catch (failure) {
    following(() => {
      if (running.signal.aborted) note.textContent = "Stopped";
      else error.textContent = failure.message;
    });
  }
  if (answer.textContent) conversation.push(question, { role: "assistant", content: answer.textContent });
  setRunning(null, turn);
}

function request(messages) {
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  const settings = { temperature: number("temperature"), max_tokens: number("max-tokens") };
  if (templated) return stream("v1/chat/completions", { messages, ...settings }, running.signal);
  // Left out, a completion's max_tokens is 16. A larger one than fits is shortened.
  settings.max_tokens ??= Number.MAX_SAFE_INTEGER;
  return stream("v1/completions", { prompt: messages.at(-1).content, ...settings }, running.signal);
}

/** Writes the reply into its turn, and returns a line about its speed. */
async function receive(turn, chunks) {
  const [reasoning, answer] = [".reasoning", ".answer"].map((part) => turn.querySelector(part));
  const sent = performance.now();
  let first, last, finish, tokens;
  for await (const { choices: [choice], usage } of chunks) {
    tokens = usage?.completion_tokens;
    if (!choice) continue;
    last = performance.now();
    first ??= last;
    finish = choice.finish_reason;
    const [thought, text] = [choice.delta?.reasoning, choice.delta?.content ?? choice.text];
    following(() => {
      if (thought) {
        reasoning.hidden = false;
        reasoning.lastElementChild.append(thought);
      }
      if (text) {
        if (!answer.firstChild) reasoning.open = false;
        answer.append(text);
      }
    });
  }
  return [
    plural(tokens, "token"),
    tokens > 1 && last > first && `${figure((1000 * (tokens - 1)) / (last - first))} tokens/s`,
    `first after ${figure(first - sent)} ms`,
    finish === "length" && "cut at the limit",
  ]
    .filter(Boolean)
    .join(" · ");
}

/** Makes a change, and keeps the end in view unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function setRunning(controller, turn) {
  running = controller;
  turn.ariaBusy = byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}
