"use strict";
const { table, calls, rows } = JSON.parse(document.getElementById("data").textContent);
const colours = ["#2563c9", "#d9730d", "#1f9254", "#b83280", "#6b5bd2", "#5c6675"];
const options = { displayModeBar: false, responsive: true };
const label = (row) => `workers ${row.workers}`;
const xaxis = { title: { text: "seconds" }, rangemode: "tozero" };
document.getElementById("table").textContent = table;

const bars = calls.map((call, index) => {
  const spans = rows.flatMap((row) => row.spans.filter((span) => span.call === call).map((span) => ({ ...span, row })));
  return {
    type: "bar",
    orientation: "h",
    name: call,
    base: spans.map((span) => span.start),
    x: spans.map((span) => span.end - span.start),
    y: spans.map((span) => label(span.row)),
    hovertext: spans.map((span) => `step ${span.step}: ${span.activity}, ${Number((span.end - span.start).toPrecision(3))} s`),
    hoverinfo: "name+text",
    marker: { color: colours[index % colours.length], opacity: spans.map((span) => (span.activity === "work" ? 1 : 0.5)) },
  };
});
const yaxis = { type: "category", automargin: true, autorange: "reversed" };
Plotly.newPlot("time", bars, { barmode: "overlay", height: 180 + 45 * rows.length, margin: { t: 10 }, xaxis: { ...xaxis }, yaxis }, options);

// A line shows a call's peak memory while the call works, and its resident memory until the next span.
const lines = rows.map((row) => ({
  name: label(row),
  mode: "lines",
  line: { shape: "hv" },
  x: row.spans.flatMap((span) => [span.start, span.end]),
  y: row.spans.flatMap((span) => [span.activity === "work" ? span.peak_memory_gib : span.resident_gib, span.resident_gib]),
}));
const memory = { title: { text: "GiB" }, rangemode: "tozero" };
Plotly.newPlot("memory", lines, { height: 320, margin: { t: 10 }, showlegend: true, xaxis: { ...xaxis }, yaxis: memory }, options);
