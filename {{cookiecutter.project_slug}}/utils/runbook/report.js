// Connects the report's tables and controls to plotly, which does the drawing.
const byId = id => document.getElementById(id);
const groups = JSON.parse(byId("data").textContent);
const boxes = [...document.querySelectorAll("#groups input")];
const COLOURS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"];
const OPTIONS = { responsive: true, displaylogo: false, showSendToCloud: false, modeBarButtonsToRemove: ["select2d", "lasso2d"] };
const colour = number => COLOURS[number % COLOURS.length];
const distinct = items => [...new Set(items)];
// plotly reads tags in its labels.
const plain = text => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const shown = () => boxes.filter(box => !box.closest("tr").hidden).map(box => Number(box.value));
const layout = (x, y) => ({ xaxis: { ...x, exponentformat: "none" }, yaxis: { ...y, exponentformat: "e" }, showlegend: false, hovermode: "closest", margin: { t: 30, r: 10, b: 45, l: 65 } });

function tracesOf(number, curve) {
  const name = `#${number + 1} ${plain(groups[number].label.slice(0, 90))}`;
  const line = (x, y, name) => ({
    x, y, name, mode: x.length < 30 ? "lines+markers" : "lines", line: { color: colour(number), width: 1.6 }, marker: { size: 4 },
    hovertemplate: "%{y} at step %{x}<br>%{fullData.name}<extra></extra>",
  });
  if (!curve.band || byId("each").checked) {
    return Object.entries(curve.runs).map(([run, [x, y]]) => line(x, y, `${name}<br>${run}`));
  }
  const [x, low, mean, high] = curve.band;
  const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  return [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: colour(number) + "30" }, line(x, mean, name)];
}

function drawCurves() {
  const metric = byId("metric").value;
  const splits = distinct(groups.flatMap(group => Object.keys(group.curves[metric] ?? {}))).sort();
  const panels = byId("curves");
  if (panels.children.length !== splits.length) {
    [...panels.children].forEach(Plotly.purge);
    panels.replaceChildren(...splits.map(() => document.createElement("div")));
  }
  splits.forEach((split, index) => {
    const drawn = shown().filter(number => boxes[number].checked && groups[number].curves[metric]?.[split]);
    const traces = drawn.flatMap(number => tracesOf(number, groups[number].curves[metric][split]));
    const y = { title: { text: plain(`${split} ${metric}`) }, type: byId("log").checked ? "log" : "linear" };
    const joins = distinct(drawn.flatMap(number => groups[number].joins));
    const shapes = joins.map(x => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: "#99a", width: 1, dash: "dot" } }));
    Plotly.react(panels.children[index], traces, { ...layout({ title: { text: "step" } }, y), shapes }, OPTIONS);
  });
}

function drawScatter() {
  const key = byId("setting").value;
  const scored = shown().filter(number => groups[number].mean !== null && key in groups[number].settings);
  const metric = groups[scored[0]]?.metric ?? "";
  const numbers = scored.filter(number => groups[number].metric === metric);
  const values = numbers.map(number => groups[number].settings[key]);
  const isNumeric = values.every(value => typeof value === "number");
  const isWide = isNumeric && Math.min(...values) > 0 && Math.max(...values) >= 10 * Math.min(...values);
  const x = isNumeric ? values : values.map(plain);
  const means = {
    x, y: numbers.map(number => groups[number].mean), mode: "markers", marker: { size: 9, color: numbers.map(colour) },
    error_y: { array: numbers.map(number => groups[number].margin), color: "#99a", thickness: 1 },
    text: numbers.map(number => `#${number + 1} ${plain(groups[number].label.slice(0, 90))}`), hovertemplate: "%{y}<br>%{text}<extra></extra>",
  };
  const repeats = {
    x: numbers.flatMap((number, index) => groups[number].scores.map(() => x[index])),
    y: numbers.flatMap(number => groups[number].scores), mode: "markers", marker: { size: 4, color: "#99a" }, hoverinfo: "y",
  };
  const axis = { title: { text: plain(key) }, type: isWide ? "log" : isNumeric ? "linear" : "category", dtick: isWide ? "D2" : undefined };
  Plotly.react("scatter", [repeats, means], layout(axis, { title: { text: plain(`val ${metric}`) } }), OPTIONS);
}

// A word is text to find in a row, or a test such as val>90 of the column whose name starts so.
function passes(row, names, word) {
  const [, key, test, wanted] = word.match(/^([^=<>]+)([=<>])(.+)$/) ?? [];
  if (!key) return [...row.cells].some(cell => cell.textContent.includes(word));
  const column = names.findIndex(name => name.split(" ")[0] === key);
  if (column < 0) return true;
  const text = row.cells[column].textContent;
  return { "=": text === wanted || Number(text) === Number(wanted), "<": parseFloat(text) < wanted, ">": parseFloat(text) > wanted }[test];
}

function draw() {
  const words = byId("filter").value.split(" ").filter(Boolean);
  for (const table of document.querySelectorAll("table")) {
    const names = [...table.querySelectorAll("th")].map(header => header.textContent);
    for (const row of table.tBodies[0].rows) row.hidden = !words.every(word => passes(row, names, word));
  }
  drawCurves();
  if (!byId("against").hidden) drawScatter();
}

function sortBy(header) {
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const body = header.closest("table").tBodies[0];
  body.append(...[...body.rows].sort((first, second) => {
    const [a, b] = [first, second].map(row => row.cells[header.cellIndex].textContent.split(" ±")[0]);
    if (a === "-" || b === "-") return (a === "-") - (b === "-");
    return sign * (isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  }));
}

function offer(id, names, first) {
  byId(id).append(...distinct(names).map(name => new Option(name, name, false, name === first)));
}

offer("metric", groups.flatMap(group => Object.keys(group.curves)), "loss");
offer("setting", groups.filter(group => group.mean !== null).flatMap(group => Object.keys(group.settings)), "optimizer.lr");
byId("against").hidden = !byId("setting").length;
boxes.forEach((box, number) => box.style.accentColor = colour(number));
document.addEventListener("input", draw);
for (const id of ["all", "none"]) {
  byId(id).onclick = () => {
    shown().forEach(number => boxes[number].checked = id === "all");
    draw();
  };
}
document.querySelectorAll("th").forEach(header => header.onclick = () => sortBy(header));
document.querySelectorAll("td a").forEach(link => link.onclick = () => void (document.querySelector(link.hash).open = true));
draw();
