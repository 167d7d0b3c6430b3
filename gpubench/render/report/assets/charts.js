// Draws the views of blocks.py with Plotly, in the colours of the style sheet.
"use strict";

// Plotly's name for each backend's marker, and its outline for the legend.
const MARKERS = new Map([
  ["cpu", ["triangle-down", "M7 1h10l-5 9z"]],
  ["cuda", ["circle", "M8 5a4 4 0 0 0 8 0a4 4 0 0 0-8 0z"]],
  ["opencl", ["square", "M8 1h8v8h-8z"]],
  ["webgpu", ["diamond", "M12 0l5 5-5 5-5-5z"]],
]);
const OTHER_MARKER = ["triangle-up", "M7 9h10l-5-9z"];
const DASHES = ["none", "6px,3px", "2px,2px", "8px,2px,2px,2px", "12px,4px", "2px,5px"];
const CONFIG = {
  displaylogo: false,
  responsive: true,
  showSendToCloud: false,
  typesetMath: false,
  modeBarButtons: [["toImage", "resetScale2d"]],
};

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

// Plotly reads a subset of HTML in every label, so each one passes through here.
const literal = (text) =>
  text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("\n", "<br>");

function shortened(text, length) {
  if (text.length <= length) return text;
  const half = Math.floor((length - 1) / 2);
  return `${text.slice(0, half)}…${text.slice(-half)}`;
}

function look(series) {
  const [symbol, outline] = MARKERS.get(series.backend) ?? OTHER_MARKER;
  return {
    color: colour(series.tone || (MARKERS.has(series.backend) ? series.backend : "other")),
    dash: DASHES[series.variant % DASHES.length],
    open: series.variant % 2 === 1,
    symbol,
    outline,
  };
}

function trace(series) {
  const { color, dash, open, symbol } = look(series);
  const line = { color, dash: dash === "none" ? "solid" : dash, width: 2 };
  const marker = { color, symbol: open ? `${symbol}-open` : symbol, size: 8 };
  const marks = {
    line: { mode: "lines+markers", line, marker },
    points: { mode: "markers", marker: { ...marker, opacity: 0.8 } },
    cloud: { mode: "markers", marker: { ...marker, size: 5, opacity: 0.6 } },
    // Its unseen markers keep the labels clear of the line.
    guide: { mode: "lines+markers+text", line, marker: { size: 10, opacity: 0 }, textposition: "top left" },
    bars: { type: "bar", orientation: "h", marker: { color }, width: 0.65, textposition: "outside", constraintext: "none" },
  };
  return {
    x: series.x,
    y: series.y,
    hovertext: series.hover.map((text) => literal([series.name, text].filter(Boolean).join("\n"))),
    hoverinfo: series.hover.length ? "text" : "skip",
    text: series.labels.map(literal),
    textfont: { color: colour("ink") },
    cliponaxis: false,
    ...marks[series.mark],
  };
}

// Plotly's own legend takes its room from the plot, and on a phone leaves it none.
function legendEntry(series, index, plot) {
  const { color, dash, open, outline } = look(series);
  const entry = document.querySelector("template").content.firstElementChild.cloneNode(true);
  const [line, marker] = entry.querySelectorAll("path");
  Object.assign(line.style, { stroke: ["line", "guide"].includes(series.mark) ? color : "none", strokeDasharray: dash });
  Object.assign(marker.style, { stroke: color, fill: open ? colour("card") : color });
  if (series.mark !== "guide") marker.setAttribute("d", outline);
  entry.append(series.name);
  entry.addEventListener("click", () => {
    const visible = entry.ariaPressed !== "true";
    entry.ariaPressed = String(visible);
    Plotly.restyle(plot, { visible }, [index]);
  });
  return entry;
}

function axis(spec, width) {
  const layout = {
    title: { text: literal(spec.title), standoff: 8 },
    type: spec.log ? "log" : "linear",
    automargin: true,
    gridcolor: colour("rule"),
    zeroline: false,
    tickangle: 0,
    tickformat: ",~r",
  };
  if (spec.ticks.length) {
    layout.tickvals = spec.ticks.map(([value]) => value);
    layout.ticktext = spec.ticks.map(([, label]) => literal(shortened(label, width / 17)));
  }
  if (spec.range) layout.range = spec.log ? spec.range.map(Math.log10) : spec.range;
  return layout;
}

function draw({ plot, legend, views, select }) {
  const view = views[select?.selectedIndex ?? 0];
  const width = plot.clientWidth;
  const layout = {
    xaxis: axis(view.x, Infinity),
    yaxis: { ...axis(view.y, width), showgrid: !view.rows, ticklabelstandoff: 6 },
    font: { family: getComputedStyle(plot).fontFamily, size: 12, color: colour("muted") },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("muted"), font: { color: colour("ink") }, align: "left" },
    // On a touch screen a drag has to scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    barmode: "overlay",
    margin: { l: 10, r: 20, t: 10, b: 10 },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
  };
  plot.style.height = view.rows ? `${70 + 28 * view.rows}px` : "";
  legend.replaceChildren(...view.series.flatMap((series, index) => (series.name ? legendEntry(series, index, plot) : [])));
  Plotly.newPlot(plot, view.series.map(trace), layout, CONFIG);
}

const charts = [...document.querySelectorAll("figure")].map((figure) => ({
  plot: figure.querySelector(".plot"),
  legend: figure.querySelector(".key"),
  views: JSON.parse(figure.querySelector("script").textContent),
  select: figure.querySelector("select"),
}));

// One chart a task, so that the page can be read and scrolled meanwhile.
function drawAll() {
  for (const chart of charts) setTimeout(draw, 0, chart);
}

for (const chart of charts) chart.select?.addEventListener("change", () => draw(chart));
matchMedia("screen and (prefers-color-scheme: dark)").addEventListener("change", drawAll);
drawAll();
