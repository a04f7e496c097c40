// The last minute of the server's figures. Rates and means come from the difference of two statuses.

import { byId, figure, stamp } from "./dom.js";

const SECONDS = 60;

const rate = (name) => (now, before) => (now[name] - before[name]) / (now.clock - before.clock);

/** Null if nothing was timed in between. */
const meanMilliseconds = (name) => (now, before) => {
  const count = now[name].count - before[name].count;
  return count ? (1000 * (now[name].seconds - before[name].seconds)) / count : null;
};

const PLOTS = [
  {
    id: "throughput",
    title: "Throughput",
    unit: "tokens/s",
    measure: rate("generated_tokens"),
    detail: (now) => `${now.running} running, ${now.waiting} waiting`,
  },
  {
    id: "cache",
    title: "KV cache",
    unit: "% used",
    measure: (now) => (100 * now.cache_tokens_used) / (now.cache_tokens || 1),
    detail: (now) => `${figure(now.cache_tokens_used)} of ${figure(now.cache_tokens)} tokens`,
  },
  {
    id: "first-token",
    title: "To first token",
    unit: "ms",
    measure: meanMilliseconds("first_token"),
    detail: (now) => `${figure(now.prompt_tokens)} tokens read`,
  },
  {
    id: "between-tokens",
    title: "Between tokens",
    unit: "ms",
    measure: meanMilliseconds("between_tokens"),
    detail: (now) => `${figure(now.generated_tokens)} tokens written`,
  },
].map((plot) => ({ ...plot, points: [], element: stamp("plot", { h2: plot.title, ".unit": plot.unit }) }));

let before = null;

export function startPlots() {
  for (const { id, element } of PLOTS) byId("plots").append(Object.assign(element, { id }));
}

export function showPlots(now) {
  // Totals that have fallen are those of a new server.
  const follows = before && now.clock > before.clock && now.generated_tokens >= before.generated_tokens;
  for (const plot of PLOTS) {
    const value = follows ? plot.measure(now, before) : null;
    plot.points = plot.points.filter((point) => follows && point.clock > now.clock - SECONDS);
    if (value !== null) plot.points.push({ clock: now.clock, value });
    draw(plot, now);
  }
  before = now;
}

function draw({ element, points, detail }, now) {
  const part = (selector) => element.querySelector(selector);
  const top = ceiling(Math.max(1, ...points.map((point) => point.value)));
  const xs = points.map((point) => 100 * (1 - (now.clock - point.clock) / SECONDS));
  const spots = points.map((point, place) => `${xs[place]} ${100 * (1 - point.value / top)}`);
  const line = spots.join("L");
  part(".value").textContent = points.length ? figure(points.at(-1).value) : "–";
  part(".detail").textContent = detail(now);
  part(".ceiling").textContent = figure(top);
  part(".line").setAttribute("d", line && `M${line}`);
  part(".dot").setAttribute("d", line && `M${spots.at(-1)}h0`);
  part(".area").setAttribute("d", line && `M${line}V100H${xs[0]}Z`);
}

/** The first round number that is not below the value. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.5, 2, 3, 4, 5, 6, 8, 10].find((digit) => digit * power >= value);
}
