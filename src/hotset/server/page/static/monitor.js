// The monitor of one engine. Every rate is the difference of its counters between two polls, or since its load.

import { drawActivity } from "./activity.js";
import { SPAN_SECONDS, barChart, legend, splitBar } from "./charts.js";
import { $, count, counted, el, figure, patch, percent, size, sum } from "./dom.js";
import { drawExperts } from "./experts.js";
import { onPoll } from "./watch.js";

const SHORTEST_SECONDS = 0.5; // of an interval; a poll out of turn makes none
const LONGEST_SECONDS = 5; // a longer one had no polls in it, and is left blank

// By name: a colour, a label, and for a term its meaning.
const TERMS = {
  gpu_wait: ["gpu", "GPU", "gpu_wait: waiting for the GPU"],
  expert_pool: ["ram", "Pool", "expert_pool: computing experts on the CPU"],
  disk_wait: ["pink", "Disk", "disk_wait: waiting for experts to be read"],
  cpu_dense: ["teal", "Dense", "cpu_dense: attention and the other dense work on the CPU"],
  drafter: ["violet", "Drafter", "drafter: guessing tokens"],
  commit: ["gold", "Commit", "commit: upkeep of the caches"],
  sampling: ["green", "Sampling", "sampling: drawing tokens"],
  python: ["grey", "Python", "python: building batches, and turning tokens into text"],
};
const PARTS = {
  expert_cache: ["gpu", "Hot set"],
  experts: ["ram", "Experts"],
  weights: ["ram", "Weights"],
  dense: ["teal", "Dense weights"],
  kv: ["gold", "KV cache"],
  state: ["pink", "State"],
  prefix_cache: ["green", "Prefix cache"],
  tower: ["gpu", "Vision tower"],
  scratch: ["violet", "Scratch"],
  driver: ["grey", "Driver"],
  process: ["grey", "Process"],
};

let snapshot = null;
let source = null; // the model and process whose intervals these are
let last = null; // the figures at the end of the last interval
let intervals = []; // {from, to, decode, prefill}, by the server's clock

function difference(now, before = {}) {
  const minus = (value, old) => (typeof value === "object" ? difference(value, old) : value - (old ?? 0));
  return Object.fromEntries(Object.entries(now).map(([name, value]) => [name, minus(value, before[name])]));
}

function record({ figures, watched, models }) {
  const origin = `${models.find((model) => model.name === watched).pid} ${watched}`;
  if (origin !== source || figures.decode.steps < last.decode.steps) [source, last, intervals] = [origin, figures, []];
  const seconds = figures.clock - last.clock;
  if (seconds < SHORTEST_SECONDS) return;
  const [decode, prefill] = ["decode", "prefill"].map((phase) => difference(figures[phase], last[phase]));
  if (seconds < LONGEST_SECONDS) intervals.push({ from: last.clock, to: figures.clock, decode, prefill });
  intervals = intervals.filter(({ from }) => from > figures.clock - SPAN_SECONDS);
  last = figures;
}

const ran = (tally) => tally.steps > 0 && tally.seconds > 0; // the two may be read a step apart
const speed = (tally) => tally.tokens / tally.seconds;
const stepMs = (tally) => (1000 * tally.seconds) / tally.steps;
const hitRate = (tally) => tally.expert_hits / tally.expert_uses;
const termsMs = (tally) => named(tally.terms, TERMS).map(([names, seconds]) => [names, (1000 * seconds) / tally.steps]);

/** Pairs each value with its entry in a table, in the table's order. Those that the table lacks come last. */
function named(values, table) {
  const names = new Set([...Object.keys(table).filter((name) => name in values), ...Object.keys(values)]);
  return [...names].map((name) => [table[name] ?? ["grey", name], values[name]]);
}

/** Gives a phase's tally of the last interval, if it had any steps. */
function recent(phase) {
  const interval = intervals.at(-1);
  return interval?.to === last.clock && ran(interval[phase]) ? interval[phase] : null;
}

function tile(name, value, unit, note) {
  const number = el("dd", { class: "number" }, el("b", {}, value), unit && ` ${unit}`);
  return el("div", { class: "card" }, el("dt", {}, name), number, el("dd", { class: "hint" }, note));
}

function rateTile(name, phase, measure, unit) {
  const whole = snapshot.figures[phase];
  if (!ran(whole)) return tile(name, "–", null, "no steps yet");
  if (!recent(phase)) return tile(name, measure(whole), unit, "mean since the load");
  return tile(name, measure(recent(phase)), unit, `now · mean ${measure(whole)}`);
}

function drawTiles({ decode, kv_pages: pages, drafted_tokens: drafted, accepted_tokens: accepted }) {
  patch($("tiles"), [
    rateTile("Decode", "decode", (tally) => figure(speed(tally)), "tok/s"),
    rateTile("Prefill", "prefill", (tally) => figure(speed(tally)), "tok/s"),
    rateTile("Step", "decode", (tally) => figure(stepMs(tally)), "ms"),
    decode.expert_uses > 0 && rateTile("Hit rate", "decode", (tally) => percent(hitRate(tally), 1), null),
    drafted > 0 && tile("Drafts kept", percent(accepted / drafted, 1), null, `of ${counted(drafted, "token")}`),
    tile("KV cache", percent(pages.in_use / pages.all), "in use", `${percent(pages.idle / pages.all)} idle, for reuse`),
  ]);
}

function drawCharts({ clock, decode }) {
  const chart = (id, phase, label, partsOf) => {
    const active = intervals.filter((interval) => ran(interval[phase]));
    const bars = active.map((one) => ({ from: clock - one.from, to: clock - one.to, parts: partsOf(one[phase]) }));
    patch($(id), barChart(bars, label, `No ${phase} seen in the last minute`));
  };
  chart("decode-chart", "decode", "Decoded tokens a second", (tally) => [["gpu", speed(tally)]]);
  chart("prefill-chart", "prefill", "Prefilled tokens a second", (tally) => [["teal", speed(tally)]]);
  chart("step-chart", "decode", "A step's terms", (tally) => termsMs(tally).map(([[colour], ms]) => [colour, ms]));
  const terms = termsMs(recent("decode") ?? decode);
  patch($("terms"), [legend(terms.map(([[colour, label, meaning], ms]) => [colour, label, figure(ms), meaning]))]);
}

function drawMemory(memory) {
  const places = ["vram", "ram"].filter((place) => place in memory);
  const nodes = places.flatMap((place) => {
    const parts = named(memory[place], PARTS);
    return [
      el("h4", {}, place.toUpperCase(), el("span", {}, size(sum(Object.values(memory[place]))))),
      splitBar(parts.map(([[colour], bytes]) => [colour, bytes])),
      legend(parts.map(([[colour, label], bytes]) => [colour, label, size(bytes)]), "pairs"),
    ];
  });
  patch($("memory"), nodes);
}

function drawTotals(figures) {
  const totals = {
    "Finished requests": figures.requests,
    "Their prompt tokens": figures.prompt_tokens,
    "Of those, cached": figures.cached_tokens,
    "Their generated tokens": figures.generated_tokens,
    "Decode steps": figures.decode.steps,
    "Prefill steps": figures.prefill.steps,
  };
  const pair = ([name, total]) => el("div", {}, el("dt", {}, name), el("dd", {}, count(total)));
  patch($("totals"), Object.entries(totals).map(pair));
}

function drawNothing(models) {
  const loading = models.some(({ state }) => state !== "unloaded");
  const [title, note] = loading
    ? ["Waiting for a model", "Its figures appear here once it is ready."]
    : ["No model is loaded", "One loads when a request names it, from the chat or from any client."];
  patch($("nothing"), [el("h2", {}, title), el("p", {}, note)]);
}

export function drawMonitor() {
  if ($("monitor").hidden) return;
  const figures = snapshot?.figures;
  $("nothing").hidden = Boolean(figures);
  $("engine").hidden = $("since").hidden = !figures;
  $("activity").hidden = !snapshot;
  if (!snapshot) return;
  drawActivity(snapshot);
  if (!figures) return drawNothing(snapshot.models);
  const model = snapshot.models.find(({ name }) => name === snapshot.watched);
  patch($("watched"), [model.name]);
  patch($("setup"), [`${model.device} · context ${count(model.context)}`]);
  drawTiles(figures);
  drawCharts(figures);
  drawExperts(figures.experts);
  drawMemory(model.memory);
  drawTotals(figures);
}

onPoll((latest, error) => {
  $("monitor").classList.toggle("stale", Boolean(error));
  if (error) return;
  snapshot = latest;
  if (snapshot.figures) record(snapshot);
  drawMonitor();
});
