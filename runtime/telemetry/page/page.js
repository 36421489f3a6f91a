// Everything from the cluster goes into the page as text, never as markup.

const REFRESH_MS = 2000;
const PLOT = { width: 380, height: 120, left: 50, top: 8, bottom: 18 };
const byId = (id) => document.getElementById(id);

function make(tag, attributes, ...children) {
  const isDrawing = ["svg", "path", "line", "text"].includes(tag);
  const node = isDrawing ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  const { style, ...plain } = attributes;
  Object.entries(plain).forEach(([name, value]) => node.setAttribute(name, value));
  Object.assign(node.style, style);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

/** Gives `parent` these children by changing those that it has, so that focus, selection and open details stay. */
function show(parent, children) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const spare = [...parent.childNodes];
  const pairs = children.map((child) => {
    const at = spare.findIndex((old) => keyOf(old) === keyOf(child));
    return [at < 0 ? child : spare.splice(at, 1)[0], child];
  });
  spare.forEach((old) => old.remove());
  pairs.forEach(([node, wanted], index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
    if (node !== wanted) update(node, wanted);
  });
}

function update(node, wanted) {
  if (node.nodeType === Node.TEXT_NODE) return node.data === wanted.data || (node.data = wanted.data);
  for (const name of wanted.getAttributeNames()) {
    if (name === "style") node.style.cssText = wanted.style.cssText;
    else node.setAttribute(name, wanted.getAttribute(name));
  }
  show(node, [...wanted.childNodes]);
}

const count = (value) => value.toLocaleString("en", { maximumFractionDigits: 1 });
const percent = (share) => `${Math.round(100 * share)}%`;
const duration = (seconds) => (seconds < 1 ? `${count(1000 * seconds)} ms` : `${count(seconds)} s`);
const gibibytes = (bytes) => `${count(bytes / 2 ** 30)} GiB`;
const clock = (time) => new Date(time).toLocaleTimeString("en-GB");
const spaced = (name) => name.replaceAll("_", " ");
const list = (lines) => make("ul", {}, lines.map((line) => make("li", {}, line)));

function showPresent({ is_draining, router_ready, groups }, trouble) {
  const unwell = groups.filter(({ state }) => state !== "ready");
  const lines = [
    is_draining && "the cluster is draining",
    !router_ready && "the router is restarting",
    ...unwell.map((group) => `${group.name} is ${spaced(group.state)}${deadRanks(group)}`),
    trouble,
  ].filter(Boolean);
  const state = (is_draining && "draining") || (unwell[0] && spaced(unwell[0].state)) || (lines.length > 0 && "in trouble");
  show(byId("present"), [make("h2", { class: state ? "bad" : "good" }, `Now: ${state || "healthy"}`), list(lines)]);
}

function deadRanks({ rank_pids }) {
  const dead = rank_pids.flatMap((pid, rank) => (pid ? [] : [`rank ${rank}`]));
  return dead.length > 0 ? `; ${dead.join(", ")} ${dead.length > 1 ? "are" : "is"} down` : "";
}

function showDiagnosis({ verdict, summary, first_event, cascade, hypotheses, what_to_change, would_not_help }) {
  const column = (heading, lines) => lines.length > 0 && make("div", {}, make("h3", {}, heading), list(lines));
  const dated = (symptom) => `${clock(symptom.began)} ${symptom.message}`;
  const weighed = ({ name, standing, evidence_for, evidence_against }) =>
    column(`${spaced(name)}: ${spaced(standing)}`, [
      ...evidence_for.map((line) => `For: ${line}`),
      ...evidence_against.map((line) => `Against: ${line}`),
    ]);
  const evidence = make("details", {}, make("summary", {}, "Evidence"), make("div", { class: "columns" }, hypotheses.map(weighed)));
  show(byId("diagnosis"), [
    make("h2", {}, first_event ? `Last incident: ${spaced(verdict)}` : "No incident since the launch"),
    make("p", {}, first_event && summary.replace(/\d{4}-\S+Z/g, clock)),
    make(
      "div",
      { class: "columns" },
      column("What happened", first_event ? [first_event, ...cascade].map(dated) : []),
      column("What to change", what_to_change),
      column("What would not help", would_not_help),
    ),
    evidence,
  ]);
}

function card(name, kind, state, facts) {
  const badge = make("span", { class: state === "ready" ? "good" : "bad" }, `● ${spaced(state)}`);
  const rows = facts.filter(Boolean).flatMap(([label, ...value]) => [make("dt", {}, label), make("dd", {}, value)]);
  return make("article", { class: "card", "data-key": name }, make("h2", {}, name, make("span", { class: "faint" }, kind), badge), make("dl", {}, rows));
}

const bar = (...shares) => make("div", { class: "bar" }, shares.map((share) => make("span", { style: { width: percent(share) } })));

function groupCard(group) {
  const { name, model, role, state, restarts, rank_pids, total_tokens, host_total_tokens, work } = group;
  const { started_tokens, hit_tokens, preemptions, hand_offs, failed_hand_offs } = work.totals;
  const pool = `${count(work.used_tokens)} used, ${count(work.cached_tokens)} cached, of ${count(total_tokens)}`;
  const host = `${count(work.host_tokens)} of ${count(host_total_tokens)}`;
  return card(name, role, state, [
    ["Model", model],
    ["Ranks", state === "unreachable" ? "their node does not answer" : `${rank_pids.filter(Boolean).length} of ${rank_pids.length} up, ${restarts} restarts${deadRanks(group)}`],
    ["Requests", `${work.running} running, ${work.queued} queued, ${preemptions} preempted`],
    ["Backlog", `${count(work.pending_tokens)} tokens, ${duration(work.predicted_wait_s)}`],
    ["KV tokens", pool, bar(work.used_tokens / total_tokens, work.cached_tokens / total_tokens)],
    host_total_tokens > 0 && ["Host tier", host, bar(0, work.host_tokens / host_total_tokens)],
    started_tokens > 0 && ["Cache hits", `${percent(hit_tokens / started_tokens)} of prompt tokens`],
    role !== "both" && ["Hand-offs", `${count(hand_offs)} done, ${failed_hand_offs} failed`],
  ]);
}

function showServices({ is_draining, router_ready, router_restarts, groups, host, gpus }) {
  const used = host && host.memory_bytes - host.available_bytes;
  const gpuFacts = (gpu) =>
    gpu.memory_bytes
      ? [`${percent(gpu.utilization)} busy, ${gibibytes(gpu.used_bytes)}, ${gpu.celsius ?? "?"} °C`, bar(gpu.used_bytes / gpu.memory_bytes)]
      : ["no reading"];
  const router = card("router", "and host", is_draining ? "draining" : router_ready ? "ready" : "restarting", [
    ["Restarts", router_restarts],
    host && ["Host CPU", percent(host.cpu), bar(host.cpu)],
    host && ["Host memory", `${gibibytes(used)} of ${gibibytes(host.memory_bytes)}`, bar(used / host.memory_bytes)],
    ...gpus.map((gpu) => [`cuda:${gpu.index}`, ...gpuFacts(gpu)]),
  ]);
  show(byId("services"), [router, ...groups.map(groupCard)]);
}

/** `series` maps each name to a function from a point to its value, or to nothing where there is none. */
function plot(title, points, format, series, least) {
  const { width, height, left, top, bottom } = PLOT;
  const lines = Object.entries(series).map(([name, read]) => [name, points.map(read)]);
  const highest = Math.max(least, ...lines.flatMap(([, values]) => values.map((value) => value ?? 0)));
  const power = 10 ** Math.floor(Math.log10(highest));
  const ceiling = power * [1, 2, 4, 6, 10].find((step) => step * power >= highest * 0.999);
  const x = (index) => left + ((width - left - 2) * index) / Math.max(points.length - 1, 1);
  const y = (value) => top + (height - top - bottom) * (1 - value / ceiling);
  const colour = (index) => ({ color: `var(--s${index % 6})` });
  const rule = (value) => [
    make("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
    make("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ];
  const time = (point, at, anchor) => point && make("text", { x: at, y: height - 3, "text-anchor": anchor }, clock(1000 * point.at_s));
  const trace = (values) =>
    values.map((value, index) => (value == null ? "" : `${values[index - 1] == null ? "M" : "L"}${x(index)} ${y(value)}h0`)).join("");
  const drawing = make(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    [0, ceiling / 2, ceiling].flatMap(rule),
    [time(points[0], left, "start"), time(points.at(-1), width, "end")],
    lines.map(([, values], index) => make("path", { d: trace(values), style: colour(index) })),
  );
  const legend = lines.map(([name], index) => make("span", {}, make("span", { style: colour(index) }, "■ "), name));
  return make("article", { class: "card" }, make("h2", {}, title), drawing, make("div", { class: "legend" }, legend));
}

function showPlots(points, groups) {
  const perGroup = (key) => Object.fromEntries(groups.map(({ name }) => [name, (point) => (Object.hasOwn(point[key], name) ? point[key][name] : null)]));
  const spread = (key) => ({ mean: (point) => point[key]?.[0], worst: (point) => point[key]?.[1] });
  const outcomes = new Set(["ok", ...points.flatMap((point) => Object.keys(point.outcomes))]);
  const ended = Object.fromEntries([...outcomes].map((name) => [spaced(name), (point) => (point.outcomes[name] ?? 0) / 2]));
  show(byId("plots"), [
    plot("Time to first token", points, duration, spread("first_token_s"), 0.01),
    plot("Time between tokens", points, duration, spread("token_gap_s"), 0.01),
    plot("Output tokens a second", points, count, { all: (point) => point.tokens_per_s }, 10),
    plot("Prompt tokens to compute", points, count, perGroup("pending_tokens"), 10),
    plot("KV pool in use", points, percent, perGroup("kv_use"), 1),
    plot("Requests that ended, a second", points, count, ended, 1),
  ]);
}

function showTenants(tenants) {
  const columns = { requests: "Requests", over_quota: "Over a quota", refused: "Refused", prompt_tokens: "Tokens in", generated_tokens: "Tokens out" };
  const heading = make("tr", {}, ["Tenant", ...Object.values(columns)].map((title) => make("th", {}, title)));
  const row = ([name, own]) =>
    make("tr", { "data-key": name }, make("td", {}, name), Object.keys(columns).map((key) => make("td", {}, count(own[key]))));
  const rows = Object.entries(tenants).map(row);
  byId("tenants").hidden = rows.length === 0;
  show(byId("tenants"), [make("h2", {}, "Tenants, in the last five minutes"), make("table", {}, make("tbody", {}, heading, rows))]);
}

function showEvents(records) {
  const row = ({ at_us, node, event }) =>
    make(
      "tr",
      { "data-key": at_us },
      make("td", { class: "faint" }, clock(at_us / 1000)),
      make("td", { class: "faint" }, node ?? event.source),
      make("td", { class: ["warn", "error"].includes(event.level) ? "bad" : "" }, event.message),
    );
  show(byId("events"), records.map(row));
}

let heardAt;

async function refresh() {
  const [main, key] = [document.querySelector("main"), sessionStorage.getItem("key")];
  let problem = "";
  try {
    const headers = key ? { authorization: `Bearer ${key}` } : {};
    const response = await fetch("ui/data", { headers, signal: AbortSignal.timeout(2 * REFRESH_MS) });
    const data = await response.json();
    byId("unlock").hidden = response.status !== 401;
    problem = data.error?.message;
    if (response.ok) {
      document.title = `Bulkhead: ${data.cluster}`;
      ["cluster", "model"].forEach((id) => show(byId(id), [new Text(data[id])]));
      [main.hidden, heardAt] = [false, Date.now()];
      showPresent(data.now, data.trouble);
      showDiagnosis(data.diagnosis);
      showServices(data.now);
      showPlots(data.points, data.now.groups);
      showTenants(data.tenants);
      showEvents(data.events);
    }
  } catch {
    problem = "contact is lost: the router does not answer; `clusterctl diagnose` still works";
  }
  report(problem);
}

function report(problem) {
  const main = document.querySelector("main");
  const age = problem && !main.hidden ? `. What is below is from ${clock(heardAt)}.` : "";
  [main.className, byId("problem").hidden] = [problem ? "stale" : "", !problem];
  show(byId("problem"), [new Text(problem ? problem[0].toUpperCase() + problem.slice(1) + age : "")]);
  [byId("link").textContent, byId("link").className] = problem ? ["not live", "bad"] : [`live at ${clock(heardAt)}`, "faint"];
  if (age) document.title = "Bulkhead: not live";
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  // A browser refuses to send any other, so it would never be found wrong.
  if (/[^!-~]/.test(key)) return report("that key has a space or a letter that is not ASCII, such as a curly quote");
  sessionStorage.setItem("key", key);
  byId("key").value = "";
  refresh();
});

for (;;) {
  // While it asks for a key there is nothing to fetch, and what it has said of the last one stays.
  if (byId("unlock").hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, REFRESH_MS));
}
