// The one selection that the whole page follows: which runs, in which lines, under which names.
const COLOURS = [
  "#0072b2",
  "#e69f00",
  "#009e73",
  "#d55e00",
  "#8e5bb5",
  "#56b4e9",
  "#8c564b",
  "#e377c2",
  "#222222",
  "#a5a51b",
];
const DASHES = ["solid", "dash", "dot", "dashdot"]; // for when the colours have run out
const MOST_KEYS = 3; // in one name

const distinct = items => [...new Set(items)];
const mean = values => values.reduce((sum, value) => sum + value, 0) / values.length;
const lowest = values => values.reduce((a, b) => Math.min(a, b), Infinity);
const highest = values => values.reduce((a, b) => Math.max(a, b), -Infinity);
const styleOf = n => ({
  colour: COLOURS[n % COLOURS.length],
  dash: DASHES[Math.floor(n / COLOURS.length) % DASHES.length],
});
const withoutRepeatKeys = settings =>
  Object.fromEntries(Object.entries(settings).filter(([key]) => !data.repeatKeys.includes(key)));

function split(items, keyOf) {
  const parts = new Map();
  for (const item of items) {
    if (!parts.has(keyOf(item))) parts.set(keyOf(item), []);
    parts.get(keyOf(item)).push(item);
  }
  return [...parts.values()];
}

// The filter decides which runs are listed. Ticks, if any of those has one, narrow them down.
function select() {
  let listed = [],
    message = "";
  try {
    listed = matching(data.runs, state.get("filter") ?? "");
  } catch (error) {
    if (!(error instanceof FilterError)) throw error;
    message = error.message;
  }
  const ticked = listed.filter(run => state.has("tick", run.id));
  const chosen = ticked.length ? ticked : listed;
  const groups = groupsOf(chosen);
  return { listed, ticked, chosen, groups, message, lines: linesOf(groups) };
}

// The runs of each setting, best first. Scores are ranked only within their contest.
function groupsOf(runs) {
  const groups = split(runs, run => run.group).map(members => {
    const counted = members.filter(run => run.counts);
    const settings = withoutRepeatKeys(members[0].settings);
    return {
      runs: members,
      counted,
      settings,
      contest: members[0].contest,
      score: estimate(counted).mean,
    };
  });
  const rank = group =>
    group.score === null
      ? Number.MAX_VALUE
      : group.runs[0].mode === "max"
        ? -group.score
        : group.score;
  return split(groups, group => group.contest).flatMap(rivals =>
    named(rivals.sort((a, b) => rank(a) - rank(b))),
  );
}

// The mean score, and the half width of its 95% interval. One run has no interval.
function estimate(runs, column) {
  const values = runs
    .map(run => run.scores[column ?? run.column])
    .filter(value => typeof value === "number");
  if (values.length < 2) return { values, mean: values[0] ?? null, margin: null };
  const middle = mean(values);
  const variance =
    (mean(values.map(value => (value - middle) ** 2)) * values.length) / (values.length - 1);
  return {
    values,
    mean: middle,
    margin: data.tLimits[values.length] * Math.sqrt(variance / values.length),
  };
}

// A line is one run, or the finished repeats of a setting. A lone setting shows each of its runs.
function linesOf(groups) {
  const isEach = state.has("each") || groups.length === 1;
  const members = groups.flatMap(group => {
    const together = isEach || !group.counted.length ? [] : [group.counted];
    const alone = group.runs.filter(run => !together[0]?.includes(run) && run.status !== "damaged");
    return [...together, ...alone.map(run => [run])];
  });
  const settingsOf = runs =>
    runs.length > 1 ? withoutRepeatKeys(runs[0].settings) : runs[0].settings;
  return members.map(runs => ({ runs, settings: settingsOf(runs) }));
}

// A line keeps the colour that it has while nothing is ticked, unless another has that already.
function colour(lines, listed) {
  const keyOf = line => line.runs[0].id;
  const usual = linesOf(groupsOf(listed)).map(keyOf);
  const taken = new Set();
  const take = (line, n) => taken.add(n) && Object.assign(line, styleOf(n));
  const isKept = line => usual.slice(0, COLOURS.length).includes(keyOf(line));
  lines.filter(isKept).forEach(line => take(line, usual.indexOf(keyOf(line))));
  let free = 0;
  for (const line of lines.filter(line => !isKept(line))) {
    while (taken.has(free)) free++;
    take(line, free);
  }
}

const namedRuns = runs => named(runs.map(run => ({ runs: [run], settings: run.settings })));

// Gives each item a label, made of what sets it apart from the others.
function named(items) {
  items.forEach(item => (item.words = []));
  addWords(items);
  for (const alike of split(items, item => item.words.join(" "))) {
    for (const item of alike) {
      const needsItsName = alike.length > 1 || !item.words.length;
      const isLoneMean = alike.length === 1 && item.runs.length > 1;
      const name = isLoneMean ? item.settings.name : item.runs[0].id;
      item.label = [...item.words, ...(needsItsName ? [name] : [])].join(" ");
    }
  }
  return items;
}

// Where much differs, the most telling key parts the items, and each part is then named by itself.
function addWords(items) {
  const all = differingKeys(items);
  const keys = all.length > MOST_KEYS ? all.slice(0, 1) : all;
  for (const item of items) {
    const own = keys.filter(
      key => key in item.settings && !(key === "fork" && item.settings.fork === "null"),
    );
    item.words.push(
      ...own.map(key =>
        key === "fork" ? `fork ${item.settings.fork}` : `${key}=${item.settings[key]}`,
      ),
    );
  }
  if (keys.length < all.length) split(items, item => item.settings[keys[0]]).forEach(addWords);
}

// The most telling first. What only follows from a choice such as model=cnn is left out.
function differingKeys(items) {
  const varies = (key, among) => distinct(among.map(item => item.settings[key])).length > 1;
  const keys = distinct(items.flatMap(item => Object.keys(item.settings))).filter(key => {
    const holders = items.filter(item => key in item.settings);
    if (data.repeatKeys.includes(key)) return varies(key, holders); // a mean has no seed
    if (!varies(key, items)) return false;
    if (!key.includes(".")) return true;
    const byChoice = split(items, item => item.settings[key.split(".")[0]]);
    return byChoice.some(part => varies(key, part)) || (!key.endsWith("_") && varies(key, holders));
  });
  const typed = new Set(items.flatMap(item => item.runs[0].typed));
  // The experiment, then typed choices and values, then the rest, seeds, and what changes no score.
  const place = key => {
    if (key === "name" || key === "script") return 0;
    if (data.freeKeys.includes(key)) return 5;
    if (data.repeatKeys.includes(key)) return 4;
    return typed.has(key) ? 1 + key.includes(".") : 3;
  };
  return keys.sort((a, b) => place(a) - place(b));
}
