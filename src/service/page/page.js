// Draws /-/status. What the service says enters the page only as text nodes, never as markup.
"use strict";

const REFRESH_MS = 2000;
const TIMEOUT_MS = 8000;
const TONES = { running: "good", waiting: "slow", paused: "slow", halted: "bad" };
// A proxy may serve the page at /prefix as well as at /prefix/.
const STATUS_URL = location.origin + location.pathname.replace(/\/?$/, "/-/status");

const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en-US");
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return seconds < 10 ? `${seconds.toFixed(1)} s` : `${Math.floor(seconds / size)} ${unit}`;
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter((child) => child != null));
  return made;
}

// Replaces only what has changed, so that a selection outlives a refresh.
function fill(parent, children) {
  children.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}

function node(id, tone, name, badge, ...lines) {
  // A long name wraps after a dot or an underscore.
  const pieces = name.split(/(?<=[._])/).flatMap((piece) => [piece, document.createElement("wbr")]);
  const title = element("div", "title", element("span", "", ...pieces), badge && element("span", "badge", badge));
  const made = element("div", `node ${tone}`, title, ...lines);
  made.id = id;
  return made;
}

const facts = (...texts) => element("p", "facts", texts.join(" · "));

function topicNode({ topic, state, lag, partitions, transactionsOf }) {
  // No partitions are known while the topic is missing or Kafka has not answered.
  const known = partitions.length ? [`lag ${number(lag)}`, count(partitions.length, "partition")] : ["lag unknown"];
  const role = transactionsOf ? [`transactions of ${transactionsOf}`] : [];
  return node(`topic:${topic}`, TONES[state], topic, state, facts(...role, ...known));
}

const skipped = (rows) => (rows ? [`${count(rows, "row")} skipped`] : []);

function projectionNode({ projection, incomplete, skippedRows }, views) {
  const readers = views.filter((view) => view.projections.includes(projection)).length;
  const [tone, badge] = incomplete ? ["slow", "incomplete"] : ["", null];
  return node(`projection:${projection}`, tone, projection, badge, facts(`in ${count(readers, "view")}`, ...skipped(skippedRows)));
}

function progressLines({ phase, ratio, remainingSeconds }) {
  const bar = Object.assign(element("progress", ""), { value: ratio });
  const left = remainingSeconds == null ? [] : [`about ${duration(remainingSeconds)} left`];
  return [bar, facts(phase, `${Math.floor(ratio * 100)}%`, ...left)];
}

// A view that keeps totals has several trigger topics.
const viewState = (view, topics) =>
  ["halted", "paused"].find((state) => topics.some((topic) => topic.view === view && topic.state === state)) ?? "running";

function viewNode(view, topics) {
  const state = viewState(view.view, topics.filter(({ topic }) => !topic.includes("_viewkeeper_next.")));
  const [tone, badge] = state !== "running" ? [TONES[state], state] : view.upToDate ? ["good", "up to date"] : ["slow", "stale"];
  const age = view.freshAsOf ? `fresh as of ${duration(view.stalenessSeconds)} ago` : "not yet built";
  const reason = view.reason ? element("p", "reason", view.reason) : null;
  const building = view.progress ?? view.swap?.progress;
  const progress = building ? progressLines(building) : [];
  const swap = view.swap ? element("p", "reason", [`swap ${view.swap.state}`, view.swap.reason].filter(Boolean).join(": ")) : null;
  const reads = view.views ? [`reads ${view.views.join(", ")}`] : [];
  const figures = facts(age, `lag ${number(view.lag)}`, ...reads, ...skipped(view.skippedRows));
  const last = Object.entries(view.transactions ?? {}).map(([source, id]) => facts(`last transaction of ${source}: ${id}`));
  return node(`view:${view.view}`, tone, view.view, badge, figures, ...last, reason, swap, ...progress);
}

function haltNotice({ topic, view }, halt) {
  const place = [`partition ${halt.partition}`, ...(halt.offset == null ? [] : [`offset ${halt.offset}`])];
  return element("div", "notice bad",
    element("strong", "", `${view ?? topic} is halted: ${halt.code}`),
    element("p", "", halt.message),
    facts(...place, `since ${new Date(halt.since).toLocaleString()}`),
    facts(halt.hint),
    element("code", "", halt.next));
}

function incompleteNotice({ projection, incomplete }) {
  return element("div", "notice slow",
    element("strong", "", `${projection} is incomplete: ${incomplete.code}`),
    element("p", "", incomplete.message),
    facts(incomplete.hint),
    incomplete.next && element("code", "", incomplete.next));
}

// One for each projection: it holds what is said of the projection as a whole.
const firstTopics = (topics) =>
  topics.filter(({ projection }, index) => projection != null && projection !== topics[index - 1]?.projection);

function warningNotice({ code, message, hint }) {
  return element("div", "notice slow", element("strong", "", `Warning: ${code}`), element("p", "", message), facts(hint));
}

function notices({ ready, problems, topics, warnings = [] }) {
  const hasNotice = (text) => topics.some(({ topic, incomplete }) =>
    text.startsWith(`${topic} is halted`) || (incomplete && text === `${incomplete.code}: ${incomplete.message}`));
  const plain = (text) => element("p", `notice ${ready ? "slow" : "bad"}`, text);
  return [
    ...problems.filter((text) => !hasNotice(text)).map(plain),
    ...topics.flatMap((topic) => topic.halts.map((halt) => haltNotice(topic, halt))),
    ...firstTopics(topics).filter((topic) => topic.incomplete).map(incompleteNotice),
    ...warnings.map(warningNotice),
  ];
}

function verdict({ ready, topics, views, sources }) {
  const some = (state) => topics.some((topic) => topic.state === state);
  if (!ready) return ["bad", "Not ready"];
  if (some("halted")) return ["bad", "Halted"];
  if (some("paused")) return ["slow", "Paused"];
  if (sources?.some((source) => source.silent)) return ["bad", "A source is silent"];
  const incomplete = topics.filter((topic) => topic.incomplete);
  if (incomplete.some((topic) => topic.state === "waiting")) return ["slow", "Waiting for a topic"];
  if (incomplete.length) return ["slow", "Incomplete"];
  return views.every((view) => view.upToDate) ? ["good", "Up to date"] : ["slow", "Catching up"];
}

function showVerdict(tone, words) {
  byId("verdict").className = `badge ${tone}`;
  if (byId("verdict").textContent !== words) byId("verdict").textContent = words;
  document.title = [words, byId("pipeline").textContent, "viewkeeper"].filter(Boolean).join(" · ");
}

let edges = [];

function drawEdges() {
  const origin = byId("graph").getBoundingClientRect();
  fill(byId("edges"), edges.map(([from, to, tone]) => {
    const [a, b] = [from, to].map((id) => byId(id).getBoundingClientRect());
    // An edge between two views stays in their column, and bows out to the left.
    const isLoop = from.startsWith("view:");
    const [x1, x2] = [(isLoop ? a.left : a.right) - origin.left, b.left - origin.left];
    const bend = isLoop ? x1 - 40 : (x1 + x2) / 2;
    const [y1, y2] = [a, b].map((box) => box.top + box.height / 2 - origin.top);
    const path = document.createElementNS("http://www.w3.org/2000/svg", "path");
    path.setAttribute("d", `M${x1},${y1} C${bend},${y1} ${bend},${y2} ${x2},${y2}`);
    path.classList.add(tone);
    path.classList.toggle("near", [from, to].some((id) => byId(id).matches(":hover")));
    return path;
  }));
}

function draw(status) {
  const { topics, views } = status;
  const sources = topics.filter((topic) => topic.projection != null);
  byId("pipeline").textContent = status.pipeline ?? "";
  const generation = status.generation == null ? "" : `generation ${status.generation} · `;
  byId("about").textContent = `${generation}version ${status.version}`;
  showVerdict(...verdict(status));
  fill(byId("notices"), notices(status));

  byId("scroller").hidden = byId("details").hidden = topics.length === 0;
  fill(byId("topics"), [...sources, ...topics.filter((topic) => topic.transactionsOf)].map(topicNode));
  fill(byId("projections"), firstTopics(topics).map((topic) => projectionNode(topic, views)));
  fill(byId("views"), views.map((view) => viewNode(view, topics)));
  edges = [
    ...sources.map(({ topic, projection, state }) => [`topic:${topic}`, `projection:${projection}`, TONES[state]]),
    ...firstTopics(topics).flatMap(({ projection, state }) => views.filter((view) => view.projections.includes(projection))
      .map((view) => [`projection:${projection}`, `view:${view.view}`, TONES[state]])),
    ...views.flatMap(({ view, views: read = [] }) =>
      read.map((from) => [`view:${from}`, `view:${view}`, TONES[viewState(from, topics)]])),
  ];
  drawEdges();

  const row = (...cells) => element("tr", "", ...cells.map((cell) => element("td", "", cell)));
  fill(byId("partitions"), topics.flatMap(({ topic, partitions }) =>
    partitions.map((each) => row(topic, ...[each.partition, each.start, each.offset, each.end, each.lag].map(number)))));
}

let answered = null;

async function refresh() {
  let silent = false;
  try {
    const response = await fetch(STATUS_URL, { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    draw(await response.json());
    answered = new Date();
  } catch (error) {
    silent = true;
    const shown = answered ? ` What follows is from ${answered.toLocaleString()}.` : "";
    byId("silence").textContent = `The service does not answer (${error.message}).${shown}`;
    showVerdict("bad", "No answer");
  }
  byId("silence").hidden = !silent;
  document.body.classList.toggle("silent", silent);
  setTimeout(refresh, REFRESH_MS);
}

new ResizeObserver(drawEdges).observe(byId("graph"));
byId("graph").addEventListener("mouseover", drawEdges);
refresh();
