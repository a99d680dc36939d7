"use strict";
// Text from a run reaches the page only through textContent, or through `plain` for Plotly's labels.
const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("data").textContent);
const colours = ["#2563c9", "#d9730d", "#1f9254", "#b83280", "#6b5bd2", "#5c6675"];
const colourOf = (index) => colours[index % colours.length];
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const number = (value) => (value == null ? "none" : String(Number(value.toPrecision(3))));
const options = { displayModeBar: false, responsive: true };

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function addRow(table, tag, cells) {
  const row = add(table, "tr");
  for (const cell of cells) add(row, tag, cell);
  return row;
}

function showSummary() {
  addRow(byId("summary"), "th", ["Run", "Steps", "First and last", "Held-out, first and last", "Seconds a step", "Predicted"]);
  const ends = (entries) => {
    const key = entries.some((entry) => "reward" in entry) ? "reward" : "loss";
    return entries.length ? `${key} ${number(entries[0][key])} → ${number(entries.at(-1)[key])}` : "";
  };
  runs.forEach((run, index) => {
    const row = addRow(byId("summary"), "td", [run.name, run.steps, ends(run.metrics), ends(run.evaluations), number(run.step_seconds), number(run.predicted_seconds)]);
    row.firstChild.style.cssText = `color: ${colourOf(index)}; font-weight: 600`;
  });
}

function curve(run, index, entries, key) {
  const trace = {
    name: plain(run.name),
    x: entries.map((entry) => entry.step),
    y: entries.map((entry) => entry[key]),
    mode: entries.length < 15 ? "lines+markers" : "lines",
    line: { color: colourOf(index), width: 1.5 },
  };
  const reach = (end) => entries.map((entry) => Math.abs(entry[`${key}_interval`]?.[end] - entry[key]));
  if (entries.some((entry) => entry[`${key}_interval`])) {
    trace.error_y = { array: reach(1), arrayminus: reach(0), color: colourOf(index), thickness: 1 };
  }
  return trace;
}

function showCurves() {
  const keysOf = (log) => [...new Set(runs.flatMap((run) => run[log].flatMap(Object.keys)))];
  const leading = ["reward", "entropy", "completion_tokens", "cut_off", "flat_groups", "loss", "grad_norm"];
  const [first, ...rest] = [...new Set([...leading, ...keysOf("metrics")])].filter((key) => key !== "step" && keysOf("metrics").includes(key));
  const isHeldOut = (key) => /^(reward|pass@|loss|accuracy)/.test(key) && !key.endsWith("_interval");
  const charts = [
    ["metrics", first],
    ...keysOf("evaluations").filter(isHeldOut).map((key) => ["evaluations", key]),
    ...rest.map((key) => ["metrics", key]),
  ];
  // Create all grid cells first, so that each chart is drawn at its final width.
  const cells = charts.map(() => add(byId("curves"), "div"));
  charts.forEach(([log, key], position) => {
    const title = { text: plain(log === "evaluations" ? `held-out ${key}` : key), font: { size: 14 } };
    const layout = { title, height: 230, margin: { l: 55, r: 15, t: 40, b: 30 }, showlegend: false, hovermode: "x", yaxis: { exponentformat: "e" } };
    Plotly.newPlot(cells[position], runs.map((run, index) => curve(run, index, run[log], key)), layout, options);
  });
}

function showTime() {
  const traces = Object.keys(runs[0].seconds).map((part, index) => ({
    type: "bar",
    orientation: "h",
    name: part,
    x: runs.map((run) => run.seconds[part]),
    y: runs.map((run) => plain(run.name)),
    marker: { color: ["#35507a", "#7fa3d6", "#c9ced8"][index] },
  }));
  const layout = {
    barmode: "stack",
    height: 120 + 35 * runs.length,
    margin: { t: 10, b: 45 },
    legend: { traceorder: "normal" },
    xaxis: { title: { text: "seconds" } },
    yaxis: { type: "category", automargin: true, autorange: "reversed" },
  };
  Plotly.newPlot("time", traces, layout, options);
}

function offer(id, labels, chosen) {
  byId(id).replaceChildren(...labels.map((label) => new Option(label)));
  byId(id).selectedIndex = chosen;
  byId(id).dispatchEvent(new Event("change"));
}

function showSamples() {
  const steps = () => runs[byId("run").selectedIndex].groups;
  const groups = () => steps()[byId("step").value] ?? [];
  byId("run").onchange = () => offer("step", Object.keys(steps()), Object.keys(steps()).length - 1);
  byId("step").onchange = () => offer("row", groups().map((group) => group.row), 0);
  byId("row").onchange = () => {
    const group = groups()[byId("row").selectedIndex] ?? { prompt: "", samples: [] };
    byId("prompt").textContent = group.prompt;
    byId("samples").replaceChildren();
    addRow(byId("samples"), "th", ["Reward", "Advantage", "Finish", "Completion"]);
    for (const sample of group.samples) {
      const row = addRow(byId("samples"), "td", [number(sample.reward), number(sample.advantage), sample.finish, sample.text]);
      row.lastChild.className = "text";
      if (sample.advantage) row.className = sample.advantage > 0 ? "better" : "worse";
    }
  };
  offer("run", runs.map((run) => run.name), 0);
}

function showRecipes() {
  for (const run of runs) {
    const details = add(byId("recipes"), "details");
    add(details, "summary", run.name);
    add(details, "pre", run.recipe);
  }
}

showSummary();
showCurves();
showTime();
showSamples();
showRecipes();
