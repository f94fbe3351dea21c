// The report's words and tables: failures, the ranking, what differs, and each run.
const MOST_TROUBLES = 3;
const MOST_BESIDE = 6;
const URGENCY = ["failed", "interrupted", "damaged"];

const byId = id => document.getElementById(id);
const formatValue = value =>
  typeof value === "number" ? String(Number(value.toPrecision(5))) : "-";
const measureOf = run => `${run.column} ${run.metric}`;
const linkTo = id =>
  tag("a", { href: `#${new URLSearchParams({ open: id })}`, "data-open": id }, id);
const swatch = ({ colour, dash }) =>
  tag("span", {
    class: "swatch",
    style: `border-top: 4px ${{ solid: "solid", dot: "dotted" }[dash] ?? "dashed"} ${colour}`,
  });
const toCopy = line =>
  tag(
    "div",
    { class: "command" },
    tag("pre", {}, line),
    tag("button", { "data-copy": true }, "Copy"),
  );
const picture = (image, alt) => tag("img", { alt, src: `data:image/png;base64,${image}` });
const quoted = word => (/^[\w./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);

// Builds an element. A child that is text stays text, whatever a user has put in it.
function tag(name, attributes, ...children) {
  const element = document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) {
    if (value) element.setAttribute(key, value === true ? "" : value);
  }
  element.append(...children.flat(2).filter(Boolean));
  return element;
}

const fill = (id, children) => update(byId(id), children.filter(Boolean));

// Replaces only what has changed, so that the reader's scrolling and marked text survive.
function update(parent, children) {
  [...parent.childNodes].slice(children.length).forEach(old => old.remove());
  children.forEach((child, n) => {
    const old = parent.childNodes[n];
    if (!old) parent.append(child);
    else if (old.cloneNode().isEqualNode(child.cloneNode()) && old.checked === child.checked)
      update(old, [...child.childNodes]);
    else old.replaceWith(child);
  });
}

function formatEstimate({ mean, margin }) {
  if (!margin) return formatValue(mean) + (margin === 0 ? " ± 0" : "");
  const decimals = Math.min(8, Math.max(0, 1 - Math.floor(Math.log10(margin))));
  return `${mean.toFixed(decimals)} ± ${margin.toFixed(decimals)}`;
}

function troubleOf({ trouble, status }, heading) {
  return tag(
    "div",
    { class: `trouble ${status}` },
    heading,
    tag("p", {}, trouble.cause),
    trouble.where && tag("p", {}, tag("code", {}, trouble.where)),
    trouble.command && [tag("p", { class: "quiet" }, trouble.advice), toCopy(trouble.command)],
  );
}

// These stand above the table and ignore its ticks, or it would move away under the pointer.
function drawTroubles({ listed }) {
  const troubled = URGENCY.flatMap(status => listed.filter(run => run.status === status));
  const labels = new Map(
    namedRuns(listed.filter(run => run.status !== "damaged")).map(item => [
      item.runs[0],
      item.words.join(" "),
    ]),
  );
  // Each is one line until it is opened, so that the ranking is on the first screen.
  const cards = troubled.map(run =>
    tag(
      "details",
      { "data-key": `trouble ${run.id}`, open: state.has("open", `trouble ${run.id}`) },
      tag(
        "summary",
        { id: `trouble ${run.id}` },
        tag("b", { class: "bad" }, `${run.id} ${run.status}`),
        ` ${run.trouble.cause}`,
      ),
      troubleOf(run, tag("p", {}, linkTo(run.id), " ", labels.get(run))),
    ),
  );
  const rest = cards.splice(MOST_TROUBLES);
  const more = tag(
    "details",
    { "data-key": "troubles", open: state.has("open", "troubles") },
    tag("summary", {}, `${rest.length} more`),
    rest,
  );
  byId("attention").hidden = !troubled.length;
  fill("troubles", [...cards, rest.length && more]);
}

// Whether a lead is more than luck is worked out in Python, and so only for a whole contest.
function drawVerdicts({ groups }) {
  const contests = split(groups, group => group.contest);
  fill(
    "verdicts",
    contests.map(rivals => {
      const [best] = rivals,
        title = best.contest;
      const isWhole =
        rivals.flatMap(group => group.runs).length ===
        data.runs.filter(run => run.contest === title).length;
      const leader = `Best of those chosen: ${best.label}, with ${measureOf(best.runs[0])} ${formatEstimate(estimate(best.counted))} (n=${best.counted.length}). Its lead may be luck; runs.py list --group tests that.`;
      const text = isWhole
        ? data.verdicts[title]?.join("\n")
        : rivals.length > 1 && best.score !== null && leader;
      return text && tag("p", {}, contests.length > 1 && tag("b", {}, `${title}\n`), text);
    }),
  );
}

function statusOf(run) {
  const marks = [
    run.markedStatus,
    run.isCutBack && "as it was before its extension",
    run.findings.length && "see the warnings about its resume",
    run.caveats.length && `${run.caveats.length} caveat${run.caveats.length > 1 ? "s" : ""}`,
    run.verdict && run.verdict !== "different" && `reproduced: ${run.verdict}`,
  ];
  const live = [
    typeof run.loss === "number" && `loss ${formatValue(run.loss)}`,
    run.timeLeft && `${run.timeLeft} left`,
  ];
  const isWell =
    ["finished", "running", "dropped"].includes(run.markedStatus) && !run.findings.length;
  return tag("span", { class: !isWell && "bad" }, [...marks, ...live].filter(Boolean).join(", "));
}

function stepOf(run) {
  const step = run.trouble?.step ?? run.step ?? "-";
  return run.status !== "finished" && run.totalSteps
    ? `${step} of ${run.totalSteps}`
    : String(step);
}

const annotationsOf = run => [
  ...run.tags.map(text => tag("span", { class: "tag" }, text)),
  ...run.notes.map(text => tag("div", { class: "quiet" }, text)),
];

// Groups, or the runs within one. A group with no finished run goes by the scores that it shows.
function sorted(items) {
  const [, minus, column] = state.get("sort")?.match(/^(-?)(.+)$/) ?? [];
  if (!column) return items;
  const valueOf = ({ label, runs, counted }) => {
    const [{ id, markedStatus, step, fields }] = runs;
    const facts = { run: id, setting: label, status: markedStatus, step, time: fields.seconds[0] };
    if (Object.hasOwn(facts, column)) return facts[column];
    return estimate(counted?.length ? counted : runs, column).mean;
  };
  return items.toSorted((first, second) => {
    const [a, b] = [valueOf(first), valueOf(second)];
    if (a === null || b === null) return (a === null) - (b === null);
    return (
      (minus ? -1 : 1) *
      (typeof a === "number" ? a - b : a.localeCompare(b, "en", { numeric: true }))
    );
  });
}

function drawTable({ listed, chosen }) {
  const splits = distinct([
    ...listed.filter(run => run.metric).map(run => run.column),
    ...listed.flatMap(run => Object.keys(run.scores).filter(name => run.scores[name] !== null)),
  ]);
  const columns = ["run", "setting", "status", "step", ...splits, "time"];
  const kindOf = column =>
    ({ run: "name", setting: "label", status: "wide", step: "step wide" })[column] ??
    (column === splits[0] ? "score" : "score wide");
  const row = (kind, runs, cells) => {
    const ids = runs.map(run => run.id);
    const box = tag("input", {
      type: "checkbox",
      id: `tick ${ids.join(" ")}`,
      "aria-label": `Choose ${ids.join(", ")}`,
      "data-tick": JSON.stringify(ids),
      checked: ids.every(id => state.has("tick", id)),
    });
    const isChosen = runs.some(run => chosen.includes(run));
    return tag(
      "tr",
      { class: isChosen ? kind : `${kind} unchosen` },
      tag("td", {}, box),
      cells.map((cell, n) => tag("td", { class: kindOf(columns[n]) }, cell)),
    );
  };
  const runRow = (kind, run, label) =>
    row(
      kind,
      [run],
      [
        linkTo(run.id),
        [label, ...annotationsOf(run), tag("div", { class: "narrow quiet" }, statusOf(run))],
        statusOf(run),
        stepOf(run),
        ...splits.map(name => formatValue(run.scores[name])),
        run.time,
      ],
    );
  const rowsOf = ({ runs, counted, words }) => {
    const missing =
      runs[0].missing?.length &&
      tag("div", { class: "quiet" }, `not started: ${runs[0].missing.join(", ")}`);
    if (runs.length === 1) return [runRow("run", runs[0], [words.join(" "), missing])];
    const scores = splits.map(name => formatEstimate(estimate(counted, name)));
    const repeats = sorted(namedRuns(runs)).map(item =>
      runRow("run repeat", item.runs[0], item.words.join(" ")),
    );
    return [
      row("group", runs, [
        `${runs.length} runs`,
        [words.join(" "), missing],
        `${counted.length} counted`,
        "",
        ...scores,
        "",
      ]),
      ...repeats,
    ];
  };
  const order = column =>
    ({ [column]: "ascending", [`-${column}`]: "descending" })[state.get("sort")];
  const header = columns.map(column =>
    tag(
      "th",
      { class: kindOf(column), "aria-sort": order(column) },
      tag("button", { id: `sort ${column}`, "data-sort": column }, column),
    ),
  );
  const bodies = split(groupsOf(listed), group => group.contest).map(rivals =>
    tag(
      "tbody",
      {},
      tag(
        "tr",
        { class: "contest" },
        tag("th", { colspan: columns.length + 1 }, rivals[0].contest),
      ),
      sorted(rivals).flatMap(rowsOf),
    ),
  );
  fill("runs", [tag("thead", {}, tag("tr", {}, tag("th", {}), header)), ...bodies]);
}

function drawDifference({ groups }) {
  const all = groups.flatMap(group => group.runs).filter(run => run.status !== "damaged");
  const runs = all.slice(0, MOST_BESIDE);
  byId("beside").hidden = runs.length < 2;
  const settings = distinct(runs.flatMap(run => Object.keys(run.settings))).map(key => [
    key,
    run => run.settings[key] ?? "-",
  ]);
  const scores = distinct(runs.flatMap(run => Object.keys(run.scores))).map(name => [
    name.includes(" ") ? name : `${name} score`,
    run =>
      run.scores[name] == null ? "-" : `${run.metric ?? ""} ${formatValue(run.scores[name])}`.trim(),
  ]);
  const rows = [
    ...settings,
    ["code and data", run => run.origin],
    ["status", run => run.markedStatus],
    ["last step", stepOf],
    ...scores,
  ]
    .filter(([, valueOf]) => distinct(runs.map(valueOf)).length > 1)
    .map(([title, valueOf]) =>
      tag(
        "tr",
        {},
        tag("th", {}, title),
        runs.map(run => tag("td", {}, valueOf(run))),
      ),
    );
  fill("difference", [
    tag(
      "thead",
      {},
      tag(
        "tr",
        {},
        tag("th", {}),
        runs.map(run => tag("th", {}, linkTo(run.id))),
      ),
    ),
    tag("tbody", {}, rows),
  ]);
  const remark = text => tag("p", { class: "quiet" }, text);
  fill("more", [
    all.length > runs.length &&
      remark(
        `These are the first ${runs.length} of ${all.length} runs. Tick those that you want side by side.`,
      ),
    ...(all.length === 2
      ? [
          remark("For their code, packages and hardware:"),
          toCopy(`python runs.py diff ${runs.map(run => quoted(run.path)).join(" ")}`),
        ]
      : []),
  ]);
}

function mediaOf({ name, saved, shown }) {
  const figure = ({ step, image, text }) =>
    tag(
      "figure",
      {},
      tag("figcaption", {}, `step ${step}`),
      image ? picture(image, name) : tag("pre", {}, text),
    );
  return [
    tag(
      "h4",
      {},
      shown.length < saved ? `${name} (${shown.length} of the ${saved} in media/)` : name,
    ),
    ...shown.map(figure),
  ];
}

function bodyOf(run) {
  const settings = Object.entries(run.settings).map(([key, value]) => `${key}=${value}`);
  const blocks = Object.entries({ ...run.blocks, ...(settings.length && { Settings: settings }) });
  return [
    run.trouble && troubleOf(run),
    ...run.forks.map(fork =>
      tag(
        "p",
        {},
        "Forked from ",
        fork.parent ? linkTo(fork.parent) : fork.path,
        ` at step ${fork.step}.`,
      ),
    ),
    ...run.media.flatMap(mediaOf),
    ...Object.entries(run.pictures).map(([name, image]) =>
      tag("figure", {}, tag("figcaption", {}, name), picture(image, name)),
    ),
    ...(run.command ? [tag("h4", {}, "Command"), toCopy(run.command)] : []),
    ...blocks.flatMap(([title, lines]) => [tag("h4", {}, title), tag("pre", {}, lines.join("\n"))]),
    run.memory && tag("figure", {}, tag("h4", {}, "Memory"), picture(run.memory, "memory")),
  ];
}

// A run that a link has opened is shown even if it is not chosen.
function drawDetails({ chosen }) {
  const isOpen = run => state.has("open", run.id);
  fill(
    "details",
    data.runs
      .filter(run => chosen.includes(run) || isOpen(run))
      .map(run =>
        tag(
          "details",
          { id: `run ${run.id}`, "data-key": run.id, open: isOpen(run) },
          tag(
            "summary",
            { id: `summary ${run.id}` },
            tag("b", {}, run.id),
            run.path !== run.id && ` ${run.path}`,
            " · ",
            statusOf(run),
            run.media.length && " · samples",
          ),
          isOpen(run) && [annotationsOf(run), bodyOf(run)],
        ),
      ),
  );
}
