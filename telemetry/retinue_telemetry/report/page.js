"use strict";
// The run's text reaches the page only as text nodes. Only what is in view is in the document.

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("run").textContent);
const scroller = byId("scroller");
const ROW = 32, TRACK = 21, MOST_TRACKS = 8, OVERSCAN = 200;
const KINDS = {
  turn: "Turn", request: "Request", tool: "Tool call", retry: "Wait before a retry",
  fallback: "Fallback", state: "State change", note: "Note",
};
const whole = Math.max(run.duration, 0.001) * 1.02;
const view = { from: 0, span: whole, rows: [], lane: null, item: null };

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// Figures

const count = (n) => n.toLocaleString("en-US");
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const tokens = (spent) => spent.input + spent.output;

function seconds(s) {
  if (s === 0) return "0";
  if (s < 1) return `${+(s * 1000).toPrecision(3)} ms`;
  if (s < 120) return `${+s.toFixed(2)} s`;
  return s < 7200 ? `${+(s / 60).toFixed(1)} min` : `${+(s / 3600).toFixed(1)} h`;
}

function dollars({ cost, unpriced }) {
  if (!cost) return unpriced ? "unknown" : "$0";
  return `${unpriced ? "≥ " : ""}$${cost.toFixed(cost >= 1 ? 2 : cost >= 0.00005 ? 4 : 6)}`;
}

// Rows

function prepare(lane) {
  lane.children = [];
  lane.up = lane.parent === null ? null : run.lanes[lane.parent];
  lane.depth = lane.up ? lane.up.depth + 1 : 0;
  lane.up?.children.push(lane);
  for (let above = lane.up; above; above = above.up) {
    const [from, to] = above.below ?? [Infinity, 0];  // when its descendants lived
    above.below = [Math.min(from, lane.start), Math.max(to, lane.end)];
  }
  lane.trouble = lane.items.some(
    (item) => ["error", "unfinished"].includes(item.status) || item.kind === "fallback");
  const labels = new Set(lane.items.map((item) => item.label));
  lane.words = [lane.metadata, ...lane.models, ...labels].join("\n").toLowerCase();
  lane.identity = `${lane.name}\n${lane.id}`.toLowerCase();
  const ends = [0];  // bars that overlap go on tracks of their own
  for (const item of lane.items) {
    item.track = 0;
    if (item.kind !== "request" && item.kind !== "tool") continue;
    const free = ends.findIndex((end) => end <= item.start);
    item.track = free >= 0 ? free : Math.min(ends.length, MOST_TRACKS - 1);
    ends[item.track] = Math.max(item.end, ends[item.track] ?? 0);
  }
  lane.height = ROW + (ends.length - 1) * TRACK;
}

const ORDERS = {
  start: (a, b) => a.start - b.start,
  cost: (a, b) => b.tree.cost - a.tree.cost || tokens(b.tree) - tokens(a.tree),
  time: (a, b) => b.end - b.start - (a.end - a.start),
};

function arrange() {
  const query = byId("filter").value.trim().toLowerCase(), trouble = byId("trouble").checked;
  const kept = new Set();
  for (const lane of run.lanes) {
    lane.named = lane.identity.includes(query) || lane.up?.named;  // a name brings its subtree
    if (!(lane.named || lane.words.includes(query)) || (trouble && !lane.trouble)) continue;
    for (let member = lane; member && !kept.has(member); member = member.up) kept.add(member);
  }
  const stacked = (lanes) =>
    lanes.filter((lane) => kept.has(lane)).sort(ORDERS[byId("order").value]).reverse();
  const pending = stacked(run.lanes.filter((lane) => !lane.up));
  let top = 0;
  view.rows = [];
  while (pending.length) {
    const lane = pending.pop();
    view.rows.push(lane);
    lane.top = top;
    top += lane.height;
    if (!lane.folded) for (const child of stacked(lane.children)) pending.push(child);
  }
  byId("lanes").style.height = `${top}px`;
  byId("empty").hidden = view.rows.length > 0;
  byId("empty").textContent = run.lanes.length ? "No agent matches." : "The log has no events.";
  draw();
}

// Drawing

const drawn = new Map();

function draw(afresh = true) {
  const scale = byId("axis").clientWidth / view.span;
  if (afresh) drawAxis(scale);
  const top = scroller.scrollTop - OVERSCAN, bottom = top + scroller.clientHeight + 2 * OVERSCAN;
  const wanted = view.rows.filter((lane) => lane.top + lane.height > top && lane.top < bottom);
  for (const [lane, node] of drawn) {
    if (afresh || !wanted.includes(lane)) { node.remove(); drawn.delete(lane); }
  }
  // Rows that stay are left alone, so that scrolling does not take the focus from them.
  let next = null;
  for (const lane of wanted.reverse()) {
    if (!drawn.has(lane)) drawn.set(lane, byId("lanes").insertBefore(drawLane(lane, scale), next));
    next = drawn.get(lane);
  }
}

function drawAxis(scale) {
  const least = 70 / Math.max(scale, 1e-9);
  const [unit, size] = least > 1800 ? ["h", 3600] : least > 30 ? ["min", 60] : ["s", 1];
  const power = size * 10 ** Math.floor(Math.log10(least / size));
  const step = power * [1, 2, 5, 10].find((n) => n * power >= least);
  const first = Math.floor(view.from / step), ticks = [];
  for (let n = first; n * step < view.from + view.span; n++) {
    const tick = element("span", "", `${+(n * step / size).toFixed(5)} ${unit}`);
    const left = (n * step - view.from) * scale;
    tick.style.left = `${left}px`;
    if (left >= 0 && left < view.span * scale - 36) ticks.push(tick);
  }
  byId("axis").replaceChildren(...ticks);
  scroller.style.setProperty("--grid", `${step * scale}px`);
  scroller.style.setProperty("--grid-start", `${(first * step - view.from) * scale}px`);
}

function drawLane(lane, scale) {
  const twist = element(lane.children.length ? "button" : "span", "twist");
  if (lane.children.length) {
    twist.append(lane.folded ? "►" : "▼");
    twist.ariaLabel = `Subagents of ${lane.name}`;
    twist.ariaExpanded = !lane.folded;
    twist.onclick = () => {
      lane.folded = !lane.folded;
      arrange();
      drawn.get(lane)?.querySelector(".twist").focus({ preventScroll: true });
    };
  }
  const name = element("button", "name", element("b", "", lane.name), lane.models.join(", "));
  name.onclick = () => choose(lane, null, name);
  const who = element("div", "who", twist, name);
  who.style.paddingLeft = `${4 + Math.min(lane.depth, 8) * 14}px`;
  const row = element("div", lane === view.lane ? "lane chosen" : "lane", who,
    element("div", "figure tokens", compact.format(tokens(lane.tree))),
    element("div", "figure cost", dollars(lane.tree)), drawTrack(lane, scale));
  row.style.top = `${lane.top}px`;
  row.style.height = `${lane.height}px`;
  return row;
}

function drawTrack(lane, scale) {
  const track = element("div", "track"), edge = view.span * scale, taken = new Set();
  if (lane.below) {
    const [left, right] = lane.below.map((at) => Math.max(-9, Math.min((at - view.from) * scale, edge)));
    const extent = track.appendChild(element("div", "extent"));
    Object.assign(extent.style, { left: `${left}px`, width: `${right - left}px` });
  }
  for (const item of lane.items) {
    const left = Math.max((item.start - view.from) * scale, item.end === null ? -20 : -2);
    const right = Math.min(((item.end ?? item.start) - view.from) * scale, edge + 20);
    if (right < -6 || left > edge + 6) continue;
    // Of look-alikes within one pixel, one is enough until the reader zooms in.
    const spot = `${item.kind} ${item.status} ${item.track} ${Math.round(left)} ${Math.round(right)}`;
    if (taken.has(spot) && item !== view.item) continue;
    taken.add(spot);
    track.append(drawItem(lane, item, left, right - left));
  }
  return track;
}

function drawItem(lane, item, left, width) {
  const node = element("button", `item ${item.kind} ${item.status}`), style = node.style;
  node.classList.toggle("chosen", item === view.item);
  node.title = item.end === null ? item.label : `${item.label}, ${seconds(item.end - item.start)}`;
  node.onclick = () => choose(lane, item, node);
  if (item.end === null) {
    node.classList.add("mark");
    Object.assign(style, { left: `${Math.max(left, 0)}px`, top: "10px" });
  } else if (item.kind === "turn") {
    Object.assign(style, {
      left: `${left - 3}px`, width: `${width + 5}px`, top: "3px", height: `${lane.height - 7}px` });
  } else {
    Object.assign(style, {
      left: `${left}px`, width: `${Math.max(width - 1, 0)}px`, top: `${6 + item.track * TRACK}px`,
      zIndex: width < 6 ? 2 : 1 });
    if (width > 40 && item.kind !== "retry") node.append(item.label);
  }
  return node;
}

// Details

function facts(pairs) {
  const given = pairs.filter(([, value]) => value !== "");
  return element("dl", "", ...given.flatMap(([k, v]) => [element("dt", "", k), element("dd", "", v)]));
}

const spending = (spent) => facts([
  ["Requests", count(spent.requests)], ["Input tokens", count(spent.input)],
  ["Output tokens", count(spent.output)], ["Cost", dollars(spent)],
  ["Requests with no price", spent.unpriced ? count(spent.unpriced) : ""],
]);

const itemDetails = (lane, item) => [
  element("h2", "", item.label), element("p", "", `${KINDS[item.kind]} · ${lane.name}`),
  facts([
    ["At", seconds(item.start)],
    ["Duration", item.end === null ? "" : seconds(item.end - item.start)],
    ["End", item.status === "unfinished" ? "not in the log" : ""],
    ...Object.entries(item.facts),
  ]),
  ...Object.entries(item.texts).flatMap(([k, v]) => [element("h3", "", k), element("pre", "", v)]),
];

const laneDetails = (lane) => [
  element("h2", "", lane.name), element("p", "", lane.models.join(", ")),
  facts([["Id", lane.id], ["Session", lane.session], ["Metadata", lane.metadata]]),
  element("h3", "", "Its own requests"), spending(lane.own),
  ...(lane.children.length ? [element("h3", "", "With its descendants"), spending(lane.tree)] : []),
  ...(lane.state ? [element("h3", "", "Last state"),
    element("pre", "", JSON.stringify(JSON.parse(lane.state), null, 2))] : []),
];

function overview() {
  const costliest = (list, of) => [...list].sort((a, b) => of(b).cost - of(a).cost).slice(0, 10);
  return [
    element("h2", "", "The whole run"),
    element("p", "", "Click a bar, a mark or an agent for details."), spending(run.total),
    element("h3", "", "Costliest models"),
    facts(costliest(run.models, (model) => model).map((model) => [model.name, dollars(model)])),
    element("h3", "", "Costliest agents, by their own requests"),
    facts(costliest(run.lanes, (lane) => lane.own).map((lane) => [lane.name, dollars(lane.own)])),
  ];
}

function choose(lane, item, node) {
  Object.assign(view, { lane, item });
  for (const old of document.querySelectorAll(".chosen")) old.classList.remove("chosen");
  for (const chosen of [node, drawn.get(lane)]) chosen?.classList.add("chosen");
  const back = element("button", "back", "×");
  back.ariaLabel = "Back to the whole run";
  back.onclick = () => choose(null, null);
  byId("details").replaceChildren(
    ...(lane ? [back, ...(item ? itemDetails(lane, item) : laneDetails(lane))] : overview()));
}

function drawTotals() {
  const items = run.lanes.flatMap((lane) => lane.items);
  const some = (test) => count(items.filter(test).length);
  const totals = [
    ["Agents", count(run.lanes.length)], ["Duration", seconds(run.duration)],
    ["Requests", some((item) => item.kind === "request")],
    ["Tool calls", some((item) => item.kind === "tool")],
    ["Retries", some((item) => item.kind === "retry")],
    ["Fallbacks", some((item) => item.kind === "fallback")],
    ["Tokens", compact.format(tokens(run.total))], ["Cost", dollars(run.total)],
    ...(run.dropped ? [["Events lost", count(run.dropped)]] : []),
  ];
  byId("totals").append(
    ...totals.map(([k, v]) => element("div", "", element("dt", "", k), element("dd", "", v))));
  if (run.lanes.length) {
    byId("when").append(new Date(run.start * 1000).toLocaleString(
      undefined, { dateStyle: "medium", timeStyle: "long" }));
  }
}

// Controls

function look(from, span) {
  view.span = span;
  view.from = Math.max(0, Math.min(from, whole - span));
  draw();
}

function zoom(factor, at) {
  const span = Math.max(0.001, Math.min(view.span * factor, whole));
  if (at === undefined) {
    const chosen = view.item ? (view.item.start - view.from) / view.span : -1;
    at = chosen >= 0 && chosen <= 1 ? chosen : 0.5;
  }
  look(view.from + (view.span - span) * at, span);
}

scroller.addEventListener("wheel", (event) => {
  const axis = byId("axis").getBoundingClientRect();
  if (event.ctrlKey || event.metaKey) {
    zoom(Math.exp(event.deltaY / 300), Math.max(0, (event.clientX - axis.left) / axis.width));
  } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
    look(view.from + event.deltaX / axis.width * view.span, view.span);
  } else return;
  event.preventDefault();
}, { passive: false });

scroller.onpointerdown = (down) => {
  if (!down.target.closest(".track") || view.span === whole) return;
  const from = view.from, perPixel = view.span / byId("axis").clientWidth;
  let dragging = false;
  window.onpointermove = (move) => {
    dragging ||= Math.abs(move.clientX - down.clientX) > 4;
    if (dragging) look(from - (move.clientX - down.clientX) * perPixel, view.span);
  };
};
window.onpointerup = window.onpointercancel = () => { window.onpointermove = null; };
window.onresize = () => draw();
window.onkeydown = (event) => { if (event.key === "Escape") choose(null, null); };
scroller.onscroll = () => draw(false);

function fold(folded) {
  for (const lane of run.lanes) lane.folded = folded;
  byId("fold").textContent = folded ? "Expand" : "Collapse";
  scroller.scrollTop = 0;
  arrange();
}

byId("fold").onclick = () => fold(byId("fold").textContent === "Collapse");
byId("filter").oninput = byId("trouble").onchange = () => fold(false);
byId("order").onchange = arrange;
byId("in").onclick = () => zoom(0.5);
byId("out").onclick = () => zoom(2);
byId("fit").onclick = () => look(0, whole);

run.lanes.forEach(prepare);
drawTotals();
choose(null, null);
arrange();
