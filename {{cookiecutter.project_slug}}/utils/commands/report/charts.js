// The report's charts, which plotly draws, and the figures that they are saved as.
const MOST_LINES = 10; // unless the reader asks for all
const MOST_SERIES = 6; // of score against setting
const WILD = 100; // a loss that peaks so many times higher than another run's does not set the range
const isTouched = matchMedia("(pointer: coarse), (max-width: 600px)");

// plotly reads tags in its labels.
const plain = text =>
  String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const wrapped = (text, width) =>
  (text.match(new RegExp(`\\S.{0,${width}}(?=\\s|$)|\\S{1,${width}}`, "gsu")) ?? [])
    .map(plain)
    .join("<br>");

function captionOf({ runs, label }) {
  if (runs.length > 1) return `${label} (mean of ${runs.length})`;
  return runs[0].markedStatus === "finished" ? label : `${label} (${runs[0].markedStatus})`;
}

function drawCurves({ listed, chosen, lines }) {
  const metric = offer("metric", distinct(chosen.flatMap(run => Object.keys(run.curves))), "loss");
  const able = lines.filter(line => line.runs.some(run => run.curves[metric]));
  // Live runs have no rank yet, but they are what the reader has come to see.
  const isLive = line => line.runs[0].status === "running";
  const first = [...able.filter(isLive), ...able.filter(line => !isLive(line))].slice(
    0,
    MOST_LINES,
  );
  const drawn = named(able.filter(line => state.has("all") || first.includes(line)));
  colour(drawn, listed);
  const splits = distinct(
    drawn.flatMap(line => line.runs.flatMap(run => Object.keys(run.curves[metric] ?? {}))),
  ).sort();
  const charts = splits.map(splitName => curveChart(drawn, metric, splitName));
  drawPanels("curves", charts);
  fill(
    "legend",
    drawn.map(line => tag("li", {}, swatch(line), captionOf(line))),
  );
  byId("offer-all").hidden = able.length <= MOST_LINES;
  const remarks = [
    !able.length &&
      (chosen.length ? "The chosen runs have logged nothing yet." : "No run is chosen."),
    drawn.length < able.length &&
      `Only the first ${drawn.length} of ${able.length} lines are drawn. Filter, tick, or draw all.`,
    able.length &&
      able.length < lines.length &&
      `${lines.length - able.length} of ${lines.length} lines have no ${metric}.`,
    ...charts.flatMap(chart => chart.remarks),
  ];
  byId("remarks").textContent = distinct(remarks.filter(Boolean)).join(" ");
}

// A line's points: at each step the mean over its runs, with their lowest and highest.
function pointsOf(line, metric, splitName, drawnIds) {
  const repeats = line.runs.map(run => {
    const [steps, values] = run.curves[metric]?.[splitName] ?? [[], []];
    // Up to its branch a fork is a copy of its parent, which it would hide.
    const branch = run.forks.findLast(fork => drawnIds.includes(fork.parent))?.step ?? 0;
    const start = Math.max(
      0,
      steps.findLastIndex(step => step <= branch),
    );
    return [steps.slice(start), values.slice(start)];
  });
  const x = distinct(repeats.flatMap(([steps]) => steps)).sort((a, b) => a - b);
  const columns = repeats.map(([steps, values]) => valuesAt(x, steps, values));
  const over = pick =>
    x.map((_, n) => pick(columns.map(values => values[n]).filter(value => value !== null)));
  return { line, x, y: over(mean), low: over(lowest), high: over(highest) };
}

// Repeats may log at other steps, so each is read off the straight line between its two nearest.
function valuesAt(wanted, steps, values) {
  let n = 0;
  return wanted.map(step => {
    while (steps[n] < step) n++;
    if (steps[n] === step) return values[n];
    if (n === 0 || n === steps.length) return null;
    const share = (step - steps[n - 1]) / (steps[n] - steps[n - 1]);
    return values[n - 1] + share * (values[n] - values[n - 1]);
  });
}

function curveChart(lines, metric, splitName) {
  const runs = lines.flatMap(line => line.runs);
  const curves = lines
    .map(line =>
      pointsOf(
        line,
        metric,
        splitName,
        runs.map(run => run.id),
      ),
    )
    .filter(curve => curve.x.length);
  const isLog = state.has("log");
  const { limits, beyond } = soundRange(curves, metric, isLog);
  const marks = distinct(
    runs.flatMap(run => [
      ...run.loops.map(step => `loop ${step}`),
      ...run.forks.map(fork => `fork ${fork.step}`),
    ]),
  );
  const stretch = highest(runs.map(run => run.stretch));
  const counted = distinct(runs.map(run => run.curves[metric]?.[splitName]?.[2]).filter(Boolean));
  const name = `${splitName} ${metric}`.trim();
  const zoom = key => state.get(key)?.split("~").map(Number);
  // A zoom that shows nothing of these lines was meant for others.
  const zoomOver = (key, values) => {
    const [low, high] = zoom(key) ?? [];
    return lowest(values) <= high && low <= highest(values) ? [low, high] : undefined;
  };
  const heights = curves.flatMap(curve => curve.y).filter(value => !isLog || value > 0);
  const yZoom = zoomOver(`y.${splitName}`, isLog ? heights.map(Math.log10) : heights);
  const xZoom = zoomOver(
    "x",
    curves.flatMap(curve => curve.x),
  );
  const yRange = yZoom ?? (isLog ? limits?.map(Math.log10) : limits);
  const decades = yRange ? yRange[1] - yRange[0] : Math.log10(highest(heights) / lowest(heights));
  const axis = (text, range) => ({ title: { text: plain(text) }, range, autorange: !range });
  return {
    title: `${distinct(runs.map(run => run.settings.name)).join(", ")}: ${name}`,
    zoomKeys: { xaxis: "x", yaxis: `y.${splitName}` },
    traces: curves.flatMap(curve => tracesOf(curve, limits)),
    layout: {
      xaxis: { ...axis(counted.join(" or "), xZoom), exponentformat: "none" },
      yaxis: { ...axis(name, yRange), ...scale(isLog), ...(isLog && logTicks(decades)) },
      shapes: counted.includes("step") ? marks.map(mark => markAt(...mark.split(" "))) : [],
    },
    remarks: [
      curves.some(curve => curve.line.runs.length > 1) &&
        "A band spans the lowest and the highest repeat.",
      stretch > 1 && `Points are means over as many as ${stretch.toLocaleString("en")} values.`,
      curves.some(curve => curve.line.runs[0].status === "failed") &&
        "A cross marks a failed run's last point.",
      beyond.length && `Off the scale: ${beyond.map(curve => curve.line.label).join("; ")}.`,
    ],
  };
}

const scale = isLog => ({
  type: isLog ? "log" : "linear",
  exponentformat: "e",
  minorloglabels: "complete",
});

// plotly would label each of 2 to 9 in every decade, and print them over each other.
const logTicks = decades => (decades < 1 ? {} : { dtick: decades < 3 ? "D2" : Math.ceil(decades / 8) });

function markAt(kind, step) {
  const label = {
    text: kind === "loop" ? "new loop" : kind,
    textposition: "end",
    textangle: 0,
    xanchor: "left",
    yanchor: "top",
    font: { size: 11, color: "#5d6675" },
  };
  return {
    type: "line",
    x0: Number(step),
    x1: Number(step),
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color: "#99a", width: 1, dash: "dot" },
    label,
  };
}

// The limits of the axis, if a curve that blew up would otherwise flatten the others.
function soundRange(curves, metric, isLog) {
  const peak = curve => highest(curve.high);
  const isWild = ({
    line: {
      runs: [run],
    },
    high,
  }) => {
    const isLoss = /loss|grad_norm/.test(metric) || (run.metric === metric && run.mode === "min");
    const peaks = curves.filter(other => other.line.runs[0].contest === run.contest).map(peak);
    return (
      run.trouble?.hasDiverged ||
      (isLoss && highest(high) > WILD * lowest(peaks.filter(value => value > 0)))
    );
  };
  const wild = curves.filter(isWild);
  const sound = curves.filter(curve => !wild.includes(curve));
  const values = sound
    .flatMap(curve => [...curve.low, ...curve.high])
    .filter(value => !isLog || value > 0);
  const [low, high] = [lowest(values), highest(values)];
  const room = 0.06 * (high - low || Math.abs(high) || 1);
  const limits = isLog ? [low / 1.2, high * 1.2] : [low - room, high + room];
  const beyond = values.length
    ? wild.filter(curve => peak(curve) > limits[1] || lowest(curve.low) < limits[0])
    : [];
  return { limits: beyond.length ? limits : undefined, beyond };
}

function tracesOf({ line, x, y, low, high }, limits = [-Infinity, Infinity]) {
  const { colour, dash } = line;
  const extra = { showlegend: false, hoverinfo: "skip" };
  const traces = [];
  if (line.runs.length > 1) {
    const edge = { ...extra, x, mode: "lines", line: { width: 0 } };
    traces.push(
      { ...edge, y: low },
      { ...edge, y: high, fill: "tonexty", fillcolor: `${colour}28` },
    );
  }
  traces.push({
    x,
    y,
    name: wrapped(captionOf(line), 36),
    mode: x.length < 30 ? "lines+markers" : "lines",
    line: { color: colour, dash, width: 2 },
    marker: { size: 5 },
    hovertemplate: "%{y} at step %{x}<br>%{fullData.name}<extra></extra>",
  });
  if (line.runs[0].status === "failed") {
    const inSight = Math.min(Math.max(y.at(-1), limits[0]), limits[1]);
    traces.push({
      ...extra,
      x: [x.at(-1)],
      y: [inSight],
      mode: "markers",
      cliponaxis: false,
      marker: { symbol: "x", size: 11, color: colour },
    });
  }
  return traces;
}

// One chart for each contest. A fork's score is owed to its parent's settings too, so it stays out.
function drawScatter({ groups }) {
  const scored = groups.filter(group => group.score !== null);
  const contests = split(
    scored.filter(group => group.settings.fork === "null"),
    group => group.contest,
  );
  const key = offer("setting", distinct(contests.flatMap(differingKeys)), "optimizer.lr");
  const varied = contests.filter(rivals => differingKeys(rivals).includes(key));
  byId("against").hidden = !varied.length;
  const hasForks = rivals =>
    scored.some(group => group.contest === rivals[0].contest && !rivals.includes(group));
  drawPanels(
    "scatter",
    varied.map(rivals =>
      scatterChart(
        rivals.filter(group => key in group.settings),
        key,
        hasForks(rivals),
      ),
    ),
  );
}

function scatterChart(groups, key, hasForks) {
  const texts = distinct(groups.map(group => group.settings[key]));
  const isNumeric = texts.every(text => NUMBER.test(text));
  const numbers = texts.map(Number);
  const isWide = isNumeric && lowest(numbers) > 0 && highest(numbers) >= 10 * lowest(numbers);
  const xOf = group => (isNumeric ? Number(group.settings[key]) : plain(group.settings[key]));
  // A series holds the settings that agree in all else.
  const others = differingKeys(groups).filter(other => other !== key);
  const nameOf = ({ settings }) =>
    others
      .filter(other => other in settings)
      .map(other => `${other}=${settings[other]}`)
      .join(" ");
  const alike = split(groups, nameOf);
  const isMixed = alike.length > MOST_SERIES;
  const traces = (isMixed ? [groups] : alike).flatMap((series, n) => {
    const estimates = series.map(group => estimate(group.counted));
    const name = isMixed ? "" : nameOf(series[0]);
    const color = styleOf(n).colour;
    const repeats = {
      x: series.flatMap((group, index) => estimates[index].values.map(() => xOf(group))),
      y: estimates.flatMap(one => one.values),
      mode: "markers",
      marker: { size: 4, color, opacity: 0.5 },
      hoverinfo: "y",
      showlegend: false,
    };
    const means = {
      x: series.map(xOf),
      y: estimates.map(one => one.mean),
      mode: "markers",
      marker: { size: 10, color },
      error_y: { array: estimates.map(one => one.margin ?? 0), color, thickness: 1, width: 0 },
      text: series.map(
        (group, index) => `${formatEstimate(estimates[index])}<br>${wrapped(group.label, 36)}`,
      ),
      name: wrapped(name, 36),
      showlegend: Boolean(name),
      hovertemplate: "%{text}<extra></extra>",
    };
    return [repeats, means];
  });
  const ticks = isNumeric && texts.length <= 8 ? { tickvals: numbers, ticktext: texts } : {};
  const remarks = [
    groups.some(group => group.counted.length > 1) && "Bars are 95% intervals over repeats.",
    isMixed && `These points also differ in ${others.join(", ")}.`,
    hasForks && "Forks are left out.",
  ];
  return {
    title: groups[0].contest,
    isCaptioned: true,
    traces,
    remarks,
    layout: {
      xaxis: {
        title: { text: plain(key) },
        ...(isNumeric ? scale(isWide) : { type: "category" }),
        ...ticks,
      },
      yaxis: { title: { text: plain(measureOf(groups[0].runs[0])) } },
      showlegend: others.length > 0 && !isMixed,
      legend: { orientation: "h", y: 1, yanchor: "bottom" },
      uirevision: key,
    },
  };
}

function drawPanels(id, charts) {
  const panels = byId(id);
  if (panels.children.length !== charts.length) {
    panels.querySelectorAll(".plot").forEach(plot => Plotly.purge(plot));
    const button = format => tag("button", { "data-save": format }, `Save ${format.toUpperCase()}`);
    const panel = () =>
      tag(
        "div",
        { class: "panel" },
        tag("div", { class: "plot" }),
        tag("p", { class: "quiet" }),
        tag("p", { class: "controls" }, button("png"), button("svg")),
      );
    panels.replaceChildren(...charts.map(panel));
  }
  charts.forEach((chart, n) => {
    const panel = panels.children[n],
      [plot, caption] = panel.children;
    const isNew = !panel.chart;
    panel.chart = chart;
    caption.textContent = chart.isCaptioned
      ? [`${chart.title}.`, ...chart.remarks.filter(Boolean)].join(" ")
      : "";
    // Under a finger a swipe must scroll the page, so there a chart does not zoom.
    const layout = {
      showlegend: false,
      hovermode: "closest",
      dragmode: isTouched.matches ? false : "zoom",
      margin: { t: 30, r: 10, b: 45, l: 55 },
      ...chart.layout,
    };
    layout.yaxis.automargin = true;
    const modeBarButtons = [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "autoScale2d"]];
    Plotly.react(plot, chart.traces, layout, {
      responsive: true,
      displaylogo: false,
      doubleClick: "autosize",
      modeBarButtons,
      ...(isTouched.matches && { displayModeBar: false }),
    });
    if (isNew) plot.on("plotly_relayout", change => keepZoom(panel.chart, change));
  });
}

function keepZoom({ zoomKeys = {} }, change) {
  const before = state.toString();
  for (const [axis, key] of Object.entries(zoomKeys)) {
    const range = change[`${axis}.range`] ?? [
      change[`${axis}.range[0]`],
      change[`${axis}.range[1]`],
    ];
    if (change[`${axis}.autorange`]) state.delete(key);
    else if (range.every(Number.isFinite))
      state.set(key, range.map(end => Number(end.toPrecision(9))).join("~"));
  }
  if (state.toString() !== before) setTimeout(changed); // once plotly has finished with this one
}

// The chart as it is zoomed, with all that it needs to stand alone on a slide or in a paper.
function saveFigure({ title, traces, layout, remarks }, format) {
  const names = traces.filter(trace => trace.showlegend !== false).map(trace => trace.name);
  const note = wrapped(remarks.filter(Boolean).join(" "), 120);
  const heading = wrapped(title, 70);
  const rowsIn = text => text.split("<br>").length;
  const top = 24 + 28 * rowsIn(heading) + 18 * rowsIn(note);
  const height = Math.max(540, top + 80 + 24 * rowsIn(names.join("<br>")));
  const frame = {
    showline: true,
    linecolor: "#444",
    ticks: "outside",
    gridcolor: "#e8e8e8",
    zeroline: false,
    automargin: true,
  };
  const figure = {
    ...layout,
    title: { text: heading, xref: "paper", x: 0, y: 1 - 24 / height, font: { size: 22 } },
    annotations: note
      ? [
          {
            text: note,
            showarrow: false,
            xref: "paper",
            yref: "paper",
            x: 0,
            y: 1,
            xanchor: "left",
            yanchor: "bottom",
            yshift: 6,
            align: "left",
            font: { size: 13, color: "#5d6675" },
          },
        ]
      : [],
    font: { family: "Helvetica, Arial, sans-serif", size: 16, color: "#111" },
    xaxis: { ...layout.xaxis, ...frame },
    yaxis: { ...layout.yaxis, ...frame },
    showlegend: names.length > 0,
    legend: { font: { size: 14 }, traceorder: "normal" },
    margin: { t: top, r: 20, b: 60, l: 70 },
  };
  const filename = title.replace(/[^\p{L}\p{N}.]+/gu, "_").slice(0, 80);
  return Plotly.downloadImage(
    { data: traces, layout: figure },
    { format, filename, width: 960, height, scale: format === "png" ? 3 : 1 },
  );
}
