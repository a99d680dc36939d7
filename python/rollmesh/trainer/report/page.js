"use strict";
// Text from a run reaches the page only through textContent, or through `plain` for Plotly's labels.
const byId = (id) => document.getElementById(id);
const { runs, groups, constants } = JSON.parse(byId("data").textContent);
const colours = ["#2563c9", "#d9730d", "#1f9254", "#b83280", "#6b5bd2", "#5c6675", "#0e8f9e", "#8a6d1a"];
const colourOf = (index) => colours[index % colours.length];
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const number = (value) => (value == null ? "none" : String(Number.isInteger(value) ? value : Number(value.toPrecision(3))));
const options = { displayModeBar: false, responsive: true };
const font = { family: "system-ui, sans-serif", size: 11, color: "#5c6675" };
const hoverlabel = { namelength: -1 }; // Plotly would cut a name after 15 characters.
const lastStep = Math.max(...runs.map((run) => run.steps));
const OPEN_GROUPS = ["Learning", "Completions"];
const LISTED_STEPS = 6;

function add(parent, tag, text = "", className = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  element.className = className;
  return element;
}

function addFolded(parent, title, note = "") {
  const details = add(parent, "details");
  add(add(details, "summary", `${title} `), "span", note, "note");
  return details;
}

function showOverview(run, index) {
  const section = add(byId("overview"), "section");
  const title = add(section, "h3", `${run.name} `);
  title.style.color = colourOf(index);
  add(title, "span", run.subject, "note");
  add(section, "p", run.outcome);
  const figures = add(section, "div", "", "figures");
  for (const { name, value, note } of run.figures) {
    const figure = add(figures, "div");
    add(figure, "div", name, "note");
    add(figure, "div", value, "value");
    add(figure, "div", note, "note");
  }
  for (const { text, steps: [first, ...later] } of run.warnings) {
    const warning = add(section, "p", `At step ${first}, ${text} `, "warning");
    const listed = later.length > LISTED_STEPS ? [...later.slice(0, LISTED_STEPS - 1), "…", later.at(-1)] : later;
    if (later.length) add(warning, "span", `Again at step${later.length > 1 ? "s" : ""} ${listed.join(", ")}.`, "note");
  }
  if (!run.warnings.length) add(section, "p", "The metrics give no cause for a warning.", "note");
}

// A mean over a window around each point, which does not lag behind the curve as an exponential mean does.
// Spikes are clamped first, since the mean would turn each into a plateau.
function smooth(line) {
  const [low, high] = boundsOf(line);
  const values = line.y.map((value) => Math.min(high, Math.max(low, value)));
  const reach = Math.floor((values.length * byId("smoothing").value) / 100);
  if (!reach) return line.y;
  return values.map((_, at) => {
    const near = values.slice(Math.max(0, at - reach), at + reach + 1);
    return near.reduce((sum, value) => sum + value) / near.length;
  });
}

function tracesOf(line, chart) {
  const color = colourOf(line.colour);
  const trace = { name: plain(line.name), x: line.x, y: line.y, line: { color, width: 1.8 }, marker: { color, size: 5 } };
  if (line.is_held_out) {
    const reach = (end) => line.intervals.map((interval, at) => Math.abs(interval[end] - line.y[at]));
    const error_y = line.intervals ? { array: reach(1), arrayminus: reach(0), color, thickness: 1, width: 2 } : {};
    return [{ ...trace, mode: "lines+markers", line: { color, width: 1.2, dash: "dot" }, marker: { color, size: 7, symbol: "diamond" }, error_y }];
  }
  trace.mode = line.x.length < 15 ? "lines+markers" : "lines";
  if (!chart.is_noisy) return [trace];
  return [{ ...trace, mode: "lines", line: { color, width: 1 }, opacity: 0.22, hoverinfo: "skip" }, { ...trace, y: smooth(line) }];
}

// The least and the greatest value, without spikes so far out that they would flatten the rest of the line.
function boundsOf(line) {
  const sorted = [...line.y, ...(line.intervals?.flat() ?? [])].sort((a, b) => a - b);
  const skipped = line.is_held_out ? 0 : Math.floor(sorted.length / 50);
  const [low, high] = [sorted[skipped], sorted.at(-1 - skipped)];
  const kept = high > low ? sorted.filter((value) => value >= 2 * low - high && value <= 2 * high - low) : sorted;
  return [kept[0], kept.at(-1)];
}

function yAxisOf(chart) {
  const axis = { exponentformat: "e", minexponent: 5, gridcolor: "#eceef2", zerolinecolor: "#c9ced8", hoverformat: ".4~g", automargin: true };
  const values = chart.lines.flatMap((line) => line.y);
  const [least, greatest] = [Math.min(...values), Math.max(...values)];
  if (chart.axis === "magnitude" && least > 0 && greatest > 100 * least) return { ...axis, type: "log", dtick: 1 };
  if (chart.axis === "share") Object.assign(axis, { tickformat: ".3~%", hoverformat: ".3~%" });
  const bounds = chart.is_noisy ? chart.lines.flatMap(boundsOf) : [least, greatest];
  if (chart.axis !== "free") bounds.push(0);
  const [low, high] = [Math.min(...bounds), Math.max(...bounds)];
  const margin = (high - low) / 20;
  return margin ? { ...axis, range: [low - margin, high + margin] } : axis;
}

function draw(cell, chart) {
  const xaxis = { range: [-0.03 * lastStep, 1.03 * lastStep], showgrid: false, zeroline: false, tickformat: "d", ticks: "outside", ...(lastStep < 10 && { dtick: 1 }) };
  const layout = { font, height: 190, margin: { l: 45, r: 16, t: 6, b: 28 }, showlegend: false, hoverlabel, hovermode: "x unified", xaxis, yaxis: yAxisOf(chart) };
  Plotly.react(cell, chart.lines.flatMap((line) => tracesOf(line, chart)), layout, options);
}

function addLegend(parent, lines) {
  for (const line of lines) add(parent, "span", `${line.is_held_out ? "◆" : "━"} ${line.name}`).style.color = colourOf(line.colour);
}

function showGroup({ title, charts }) {
  const details = addFolded(byId("curves"), title, charts.map((chart) => chart.title).join(" · "));
  const grid = add(details, "div", "", "charts");
  const cells = charts.map((chart) => {
    const figure = add(grid, "figure");
    add(figure, "figcaption", chart.title);
    const cell = add(figure, "div");
    if (runs.length === 1) addLegend(add(figure, "div", "", "legend note"), chart.lines);
    return cell;
  });
  // A chart in a folded group has no width yet, so it is drawn when the group opens.
  const drawAll = () => {
    details.querySelector(".note").hidden = details.open;
    if (details.open) charts.forEach((chart, at) => draw(cells[at], chart));
  };
  details.addEventListener("toggle", drawAll);
  byId("smoothing").addEventListener("change", drawAll);
  details.open = OPEN_GROUPS.includes(title);
}

function showConstants() {
  const table = add(addFolded(byId("curves"), "Constant", `${constants.length} of the metrics never changed`), "table");
  const header = add(table, "tr");
  for (const name of ["Metric", ...runs.map((run) => run.name)]) add(header, "th", name);
  for (const [name, values] of constants) {
    const row = add(table, "tr");
    for (const text of [name, ...values.map(number)]) add(row, "td", text);
  }
}

function showTime() {
  const longest = Math.max(...runs.flatMap((run) => Object.values(run.seconds)));
  const [unit, size] = longest > 7200 ? ["hours", 3600] : longest > 300 ? ["minutes", 60] : ["seconds", 1];
  const traces = Object.keys(runs[0].seconds).map((part, index) => ({
    type: "bar",
    orientation: "h",
    name: part,
    x: runs.map((run) => run.seconds[part] / size),
    y: runs.map((run) => plain(run.name)),
    marker: { color: ["#35507a", "#5c8fd6", "#8a93a3"][index] },
  }));
  const layout = {
    font,
    hoverlabel,
    barmode: "stack",
    height: 60 + 30 * runs.length,
    margin: { l: 10, r: 10, t: 10, b: 40 },
    showlegend: false,
    xaxis: { title: { text: unit }, hoverformat: ".3~g" },
    yaxis: { type: "category", automargin: true, autorange: "reversed" },
  };
  Plotly.newPlot("time", traces, layout, options);
  for (const { name, marker } of traces) add(byId("activities"), "span", `■ ${name}`).style.color = marker.color;
}

function offer(id, labels, chosen) {
  byId(id).replaceChildren(...labels.map((label) => new Option(label)));
  byId(id).selectedIndex = chosen;
  byId(id).dispatchEvent(new Event("change"));
}

function addText(title, text) {
  const box = add(byId("group"), "div", "", "box");
  add(box, "div", title, "note");
  add(box, "pre", text);
}

function addFigure(heading, name, value) {
  heading.append(`${name}\u00a0`);
  add(heading, "b", `${number(value)} `);
}

// Only a message that the model sampled in this sequence has a `turn`.
function addMessage(box, { role, turn, reasoning, content, tool_calls }) {
  const { is_trained, ...figures } = turn ?? {};
  const mark = turn ? (is_trained ? "trained" : "sampled") : "";
  const message = add(box, "div", "", `message ${mark}`);
  const heading = add(message, "div", "", "note");
  add(heading, "b", `${role} `);
  if (mark) add(heading, "span", `${mark} `, "mark");
  for (const [name, value] of Object.entries(figures)) addFigure(heading, name, value);
  for (const [label, text] of [["reasoning", reasoning], ["", content], ["calls", tool_calls]]) {
    if (!text) continue;
    const part = add(message, "div", "", `part ${label}`);
    if (label) add(part, "span", label, "note");
    add(part, "pre", text);
  }
}

function addConversation(box, messages) {
  messages.forEach((message, at) => {
    const { heading, omitted_before } = message;
    if (omitted_before) add(box, "p", `[Messages not shown: ${omitted_before}]`, "note");
    if (heading && heading !== messages[at - 1]?.heading) add(box, "h4", heading);
    addMessage(box, message);
  });
}

function showSampleGroup(group) {
  if (group.prompt != null) addText("Prompt", group.prompt);
  if (group.ground_truth != null) addText("Right answer", group.ground_truth);
  for (const { completion, messages, finish, ...numbers } of group.samples) {
    const box = add(byId("group"), "div", "", `box ${numbers.advantage ? (numbers.advantage > 0 ? "better" : "worse") : ""}`);
    const heading = add(box, "div", "", "note");
    for (const [name, value] of Object.entries(numbers)) {
      if (group.samples.some((sample) => sample[name] != null)) addFigure(heading, name.replace(/^reward\//, ""), value);
    }
    if (finish === "length") add(heading, "b", "cut\u00a0off");
    if (messages) addConversation(box, messages);
    else add(box, "pre", completion);
  }
}

function showSamples() {
  const sampled = runs.filter((run) => run.samples.length);
  byId("samples").hidden = !sampled.length;
  if (!sampled.length) return;
  const steps = () => sampled[byId("run").selectedIndex].samples;
  const rows = () => steps()[byId("step").selectedIndex].groups;
  byId("run").onchange = () => offer("step", steps().map((each) => each.step), steps().length - 1);
  byId("step").onchange = () => offer("row", rows().map(({ row, part }) => (part ? `${row} (${part})` : row)), 0);
  byId("row").onchange = () => {
    byId("group").replaceChildren();
    showSampleGroup(rows()[byId("row").selectedIndex]);
  };
  byId("run").parentElement.style.display = runs.length > 1 ? "" : "none";
  offer("run", sampled.map((run) => run.name), 0);
}

runs.forEach(showOverview);
if (runs.length > 1) addLegend(byId("runs"), runs.map(({ name }, colour) => ({ name, colour })));
groups.forEach(showGroup);
if (constants.length) showConstants();
showTime();
showSamples();
for (const run of runs) add(addFolded(byId("recipes"), run.name), "pre", run.recipe);
