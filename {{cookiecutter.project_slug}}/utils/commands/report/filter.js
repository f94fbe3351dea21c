// The page's filter. It is a twin of the one in listing.py, so change both together.
const TEST = /^([^<>=!]+?)\s*(!=|<=|>=|=|<|>)\s*(.*)$/s;
const NUMBER = /^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$/;
const DATE = /^\d{4}-\d\d(-\d\d([T ]\d\d(:\d\d){0,2})?)?$/;
const STARTS_AS_A_DATE = /^\d{4}-\d\d/;
const ORDERS = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
};

class FilterError extends Error {}

// The runs that pass each word of the text. A word is a test, or else something to search for.
function matching(runs, text) {
  const checks = wordsOf(text).map(word =>
    /[<>=]/.test(word) ? testFor(word, runs) : searchFor(word),
  );
  return runs.filter(run => checks.every(check => check(run)));
}

// As a shell splits them, but a quote may still be open, since the reader may be typing.
function wordsOf(text) {
  const words = text.match(/(?:"[^"]*"?|'[^']*'?|[^\s"'])+/g) ?? [];
  return words.map(word => word.replace(/"([^"]*)"?|'([^']*)'?/g, "$1$2"));
}

function searchFor(word) {
  const texts = run => [
    run.id,
    run.path,
    run.markedStatus,
    ...Object.values(run.settings),
    ...run.tags,
    ...run.notes,
  ];
  return run => texts(run).some(text => text.toLowerCase().includes(word.toLowerCase()));
}

function testFor(word, runs) {
  const [, key, test, wanted] = word.match(TEST) ?? [];
  if (!key) throw new FilterError(`cannot read the filter '${word}'; try model=cnn or score>95`);
  const known = new Set(runs.flatMap(run => Object.keys(run.fields)));
  const ending = `.${key.replace(/^-+/, "").replaceAll("-", "_")}`;
  const keys = known.has(key) ? [key] : [...known].filter(name => `.${name}`.endsWith(ending));
  if (runs.length && !keys.length)
    throw new FilterError(`no run has '${key}'${didYouMean(key, [...known])}`);
  const valuesOf = run => {
    const values = keys.flatMap(name => (Object.hasOwn(run.fields, name) ? run.fields[name] : []));
    return values.length ? values : [null];
  };
  const present = runs.flatMap(valuesOf).filter(value => value !== null);
  const isNumeric = present.length && present.every(value => typeof value === "number");
  if (test in ORDERS && isNumeric && typeof asValue(wanted) !== "number") {
    throw new FilterError(`in the filter '${word}', ${key} must be compared with a number`);
  }
  if (key === "started" && !wanted.includes("*") && !DATE.test(wanted)) {
    throw new FilterError(
      `in the filter '${word}', give a date such as 2026-01-31 or 2026-01-31T14:00`,
    );
  }
  if (test === "!=") return run => !valuesOf(run).some(value => holds(value, "=", wanted));
  return run => valuesOf(run).some(value => holds(value, test, wanted));
}

function asValue(text) {
  if (text === "null") return null;
  return NUMBER.test(text) ? Number(text) : text;
}

function holds(value, test, text) {
  let wanted = asValue(text);
  if (typeof value === "string" && DATE.test(text) && STARTS_AS_A_DATE.test(value)) {
    wanted = text.replace(" ", "T");
    value = value.slice(0, wanted.length); // so a day stands for all of its moments
  }
  if (test !== "=")
    return value !== null && typeof value === typeof wanted && ORDERS[test](value, wanted);
  if (typeof value !== "string" || typeof wanted !== "string") return value === wanted;
  const pattern = wanted
    .replace(/[\\^$.+()[\]{}|]/g, "\\$&")
    .replaceAll("?", ".")
    .replace(/\*+/g, ".*");
  return new RegExp(`^${pattern}$`, "su").test(value);
}

function didYouMean(word, keys) {
  const likeness = key =>
    key.endsWith(`.${word}`) ? 2 : (2 * sharedLetters(word, key)) / (word.length + key.length);
  const [best] = keys.sort().sort((a, b) => likeness(b) - likeness(a));
  return likeness(best) >= 0.6 ? ` (did you mean ${best}?)` : "";
}

// The length of their longest common subsequence.
function sharedLetters(first, second) {
  let above = Array(second.length + 1).fill(0);
  for (const letter of first) {
    const row = [0];
    second
      .split("")
      .forEach((other, n) =>
        row.push(letter === other ? above[n] + 1 : Math.max(row[n], above[n + 1])),
      );
    above = row;
  }
  return above.at(-1);
}
