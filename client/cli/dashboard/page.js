// Draws jobs.json, which has the jobs of `fanfold jobs --json` with their history. Names come from
// users, so every string enters the page as a text node.

const LEFT = 64; // The room for a chart's labels, in the units of its viewBox.

// By outcome, the share of its row that a round's mark fills, so that colour is not the only sign.
const MARK_HEIGHTS = { counted: 1, clipped: 0.7, late: 0.4, refused: 1, absent: 0.15 };

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(2));
  return node;
}
const html = (tag, attributes, ...children) =>
  build(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const label = (x, y, anchor, text) =>
  svg("text", { x, y, "text-anchor": anchor, "dominant-baseline": "middle" }, text);

const number = (value) => (value === null ? "-" : String(Number(value.toPrecision(3))));
const seconds = (value) => (value < 1 ? `${number(value * 1000)} ms` : `${number(value)} s`);

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${number(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function roundName(round) {
  return `${round.kind} ${round.key}` + (round.fragment ? ` of "${round.fragment}"` : "");
}

function summary(job) {
  const steps = Object.values(job.steps);
  const [least, most] = [Math.min(...steps), Math.max(...steps)];
  const connected = job.workers.filter((worker) => worker.connected).length;
  return [
    steps.length && (least === most ? `step ${least}` : `steps ${least} to ${most}`),
    steps.length > 1 && `${steps.length} fragments`,
    job.idle ? "idle" : `${connected} of ${job.world_size} workers connected`,
    job.min_workers ? `at least ${job.min_workers} in a round` : !job.idle && "strict",
    job.durable && "durable",
    job.world_size && `${job.completed_rounds} rounds completed`,
    `on ${job.target}`,
  ].filter(Boolean).join(" · ");
}

function openRound(round) {
  const waits = round.missing.length ? `, and waits for ranks ${round.missing.join(", ")}` : "";
  return html("p", {}, `${roundName(round)} has been open for ${seconds(round.age_seconds)}${waits}`);
}

function workerTable(job) {
  const norm = (w) => number(w.norm) + (w.outlier ? ` (${number(w.norm_ratio)} times the median)` : "");
  const counts = {
    Counted: (w) => w.counted,
    Missed: (w) => w.missed,
    Refused: (w) => w.refused,
    Clipped: (w) => w.clipped,
    Late: (w) => seconds(w.lateness_seconds),
    Sent: (w) => size(w.bytes),
    Norm: norm,
  };
  const columns = Object.entries({
    Rank: (w) => w.rank,
    State: (w) => (w.connected ? "connected" : "gone"),
    ...(job.min_workers ? counts : {}),
    Process: (w) => `${w.pid} on ${w.host}`,
  });
  const row = (w) =>
    html("tr", { class: `${w.connected ? "" : "gone"} ${w.outlier ? "outlier" : ""}` },
      columns.map(([, cell]) => html("td", cell === norm ? { class: "norm" } : {}, cell(w))));
  const heads = html("tr", {}, columns.map(([head]) => html("th", {}, head)));
  return html("div", { class: "scrolls" }, html("table", {}, heads, job.workers.map(row)));
}

// Every chart has a slot for each round, oldest first, with the rounds' keys below.
function chart(title, rounds, width, height, draw) {
  const slot = Math.min((width - LEFT - 8) / rounds.length, 48);
  const x = (index) => LEFT + (index + 0.5) * slot;
  const every = Math.ceil(48 / slot);
  const keys = rounds.map((round, index) =>
    index % every ? [] : label(x(index), height + 14, "middle", round.key));
  const viewBox = `0 0 ${width} ${height + 24}`;
  return html("div", {}, html("h3", {}, title),
    svg("svg", { viewBox, role: "img", "aria-label": title }, draw(x, slot), keys));
}

function mark(outcome, x, y, width, height, ...children) {
  const filled = height * MARK_HEIGHTS[outcome];
  const box = { x, y: y + (height - filled) / 2, width, height: filled };
  return svg("rect", { class: outcome, rx: 1, ...box }, children);
}

function timeline(job) {
  const rows = new Map(job.workers.map((worker, row) => [worker.rank, row]));
  const pitch = Math.max(3, Math.min(18, 480 / rows.size));
  const ranks = job.workers.map((worker, row) =>
    row % Math.ceil(14 / pitch) ? [] : label(LEFT - 8, (row + 0.5) * pitch, "end", `rank ${worker.rank}`));
  const marks = (x, slot) => job.history.map((round, index) => round.entries.map((entry) => {
    const late = entry.lateness_seconds ? `, ${seconds(entry.lateness_seconds)} after the first` : "";
    const tip = svg("title", {}, `${roundName(round)}: rank ${entry.rank} ${entry.outcome}${late}`);
    return mark(entry.outcome, x(index) - slot * 0.42, (rows.get(entry.rank) + 0.1) * pitch,
      slot * 0.84, pitch * 0.8, tip);
  }));
  const legend = Object.keys(MARK_HEIGHTS).map((outcome) =>
    html("span", {}, svg("svg", { viewBox: "0 0 14 14" }, mark(outcome, 0, 0, 14, 14)), outcome));
  const drawn = chart("Who made which round", job.history, 1080, rows.size * pitch,
    (x, slot) => [ranks, marks(x, slot).flat()]);
  return html("div", {}, drawn, html("div", { class: "legend" }, legend));
}

// An axis whose `place` goes from 0 to 1 over the `ticks`.
function linearAxis(values) {
  const most = Math.max(...values, 1e-6);
  const unit = 10 ** Math.floor(Math.log10(most / 4));
  const step = [1, 2, 5, 10].map((factor) => factor * unit).find((each) => each * 4 >= most);
  const count = Math.ceil(most / step);
  const ticks = Array.from({ length: count + 1 }, (_, index) => index * step);
  return { ticks, place: (value) => value / (count * step) };
}

function logAxis(values) {
  const low = Math.floor(Math.log10(Math.min(...values)));
  const span = Math.max(Math.ceil(Math.log10(Math.max(...values))) - low, 1);
  const step = Math.ceil(span / 6);
  const count = Math.ceil(span / step);
  const ticks = Array.from({ length: count + 1 }, (_, index) => 10 ** (low + index * step));
  return { ticks, place: (value) => (Math.log10(value) - low) / (count * step) };
}

// Each of `lines` has a `name`, a `style`, and for each round a value, null to leave a gap, or
// undefined for a round that is not the line's.
function plot(title, rounds, lines, makeAxis, format) {
  const [width, height] = [528, 170];
  const values = lines.flatMap((line) => line.values).filter(Number.isFinite);
  if (!values.length) return [];
  const { ticks, place } = makeAxis(values);
  const y = (value) => height - place(value) * (height - 8);
  const grid = ticks.flatMap((tick) => [
    svg("line", { class: "grid", x1: LEFT, x2: width, y1: y(tick), y2: y(tick) }),
    label(LEFT - 8, y(tick), "end", format(tick)),
  ]);
  const path = (x) => ({ name, style, values }) => {
    const own = [...values.entries()].filter(([, value]) => value !== undefined);
    const moves = own.map(([index, value], at) =>
      value === null ? "" : `${at && own[at - 1][1] !== null ? "L" : "M"}${x(index)},${y(value)}h0`);
    return svg("path", { class: `series ${style}`, d: moves.join("") }, svg("title", {}, name));
  };
  return chart(title, rounds, width, height, (x) => [grid, lines.map(path(x))]);
}

function normPlot(job) {
  const norms = job.history.map((round) => new Map(round.entries.map((e) => [e.rank, e.norm])));
  const fragments = job.history.map((round) => (round.kind === "step" ? round.fragment : null));
  const stepped = [...new Set(fragments)].filter((fragment) => fragment !== null);
  const lines = job.workers.flatMap((worker) => stepped.map((fragment) => ({
    name: `rank ${worker.rank}` + (stepped.length > 1 ? ` in "${fragment}"` : ""),
    style: worker.outlier ? "outlier" : "faint",
    values: norms.map((byRank, index) =>
      fragments[index] === fragment ? byRank.get(worker.rank) || null : undefined),
  })));
  const outliers = job.workers.filter((worker) => worker.outlier).map((worker) => worker.rank);
  const note = outliers.length ? ` (in red: ${outliers.map((r) => `rank ${r}`).join(", ")})` : "";
  return plot(`Each worker's delta norm${note}`, job.history, lines, logAxis, number);
}

function timePlot(job) {
  const values = job.history.map((round) => round.duration_seconds);
  const lines = [{ name: "round time", style: "", values }];
  return plot("Round time, from the first call to the result", job.history, lines, linearAxis, seconds);
}

function jobSection(job) {
  return html("section", {},
    html("h2", {}, job.name),
    html("p", {}, summary(job)),
    job.history ? [timeline(job), html("div", { class: "pair" }, normPlot(job), timePlot(job))] : [],
    job.workers.length ? [html("h3", {}, "Workers"), workerTable(job)] : [],
    job.open_rounds.slice(0, 8).map(openRound));
}

function showErrors(errors) {
  document.getElementById("errors").replaceChildren(...errors.map((text) => html("li", {}, text)));
}

let shown = "";

async function refresh() {
  try {
    const text = await (await fetch("jobs.json")).text();
    if (text === shown) return;
    const { jobs, errors } = JSON.parse((shown = text));
    showErrors(errors);
    const empty = errors.length ? [] : [html("p", {}, "No jobs.")];
    document.getElementById("jobs").replaceChildren(...(jobs.length ? jobs.map(jobSection) : empty));
  } catch (error) {
    shown = "";
    showErrors([`This page is out of date, since fanfold dashboard does not answer: ${error.message}`]);
  } finally {
    setTimeout(refresh, 2000);
  }
}

refresh();
