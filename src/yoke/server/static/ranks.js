// Each worker, with its share of every part of the model drawn as a stretch of the whole.

import { byId, plural, showHealth, stamp } from "./dom.js";

const PARTS = {
  layers: "Layers",
  heads: "Heads",
  kv_heads: "KV heads",
  mlp: "MLP",
  experts: "Experts",
  vocab: "Vocabulary",
};

let shown = null;

export function showRanks({ ranks, restarts }) {
  const state = JSON.stringify([ranks, restarts]);
  if (state === shown) return; // drawing again would drop the reader's selection
  shown = state;
  const nodes = new Set(ranks.map((rank) => rank.node)).size;
  byId("layout").textContent = ranks.length
    ? `${plural(ranks.length, "device")} on ${plural(nodes, "node")} · ${plural(restarts, "restart")}`
    : "The workers are starting";
  const totals = Object.keys(PARTS)
    .map((part) => [part, Math.max(0, ...ranks.map((rank) => rank.shard[part][1]))])
    .filter(([, total]) => total);
  byId("rank-list").replaceChildren(...ranks.map((rank) => row(rank, totals)));
}

function row({ rank, node, device, pid, health, shard }, totals) {
  const element = stamp("rank", { h3: `Rank ${rank}`, ".note": `node ${node} · ${device} · pid ${pid}` });
  showHealth(element.querySelector(".health"), health);
  element.querySelector("dl").append(...totals.map(([part, total]) => share(PARTS[part], shard[part], total)));
  return element;
}

function share(name, [start, stop], total) {
  const range = stop - start > 1 ? `${start}–${stop - 1}` : stop > start ? `${start}` : "none";
  const element = stamp("share", { dt: name, ".range": range });
  const bar = element.querySelector(".track span");
  bar.style.marginLeft = `${(100 * start) / total}%`;
  bar.style.width = `${(100 * (stop - start)) / total}%`;
  element.title = `${name}: ${stop - start} of ${total}`;
  return element;
}
