// Runs the report's page. All that the reader has chosen is `state`, which lives in the address.
// After each change, selection.js works out the selection and every part is drawn from it.
const FEED_SECONDS = 2;
let data; // from data.py
let state = new URLSearchParams(location.hash.slice(1));
let typing;

// The page's last script calls this, and so does each update from `runs.py report --watch`.
function show(latest) {
  if (latest.written === data?.written) return;
  const isFirst = !data;
  data = latest;
  byId("written").textContent = data.written;
  if (isFirst) arrive();
  else draw();
}

function arrive() {
  byId("filter").value = state.get("filter") ?? "";
  draw();
  // After a reload the browser itself goes back to where the reader was.
  const isReload = performance.getEntriesByType("navigation")[0]?.type === "reload";
  if (!isReload) byId(`run ${state.getAll("open").at(-1)}`)?.scrollIntoView();
}

function draw() {
  const focused = document.activeElement.id;
  const selection = select();
  const { listed, ticked, message } = selection;
  byId("count").textContent =
    `${listed.length} of ${data.runs.length} runs` +
    (ticked.length ? `, ${ticked.length} ticked` : "");
  const nothing = data.runs.length
    ? "No run passes this filter. Try a word such as failed, or a test such as lr=0.01."
    : "There are no runs yet.";
  byId("message").textContent = message || (listed.length ? "" : nothing);
  for (const key of ["log", "each", "all"]) byId(key).checked = state.has(key);
  byId("tick-none").disabled = !state.has("tick");
  byId("unzoom").disabled = !zoomKeys().length;
  for (const part of [
    drawTroubles,
    drawVerdicts,
    drawTable,
    drawCurves,
    drawDifference,
    drawScatter,
    drawDetails,
  ])
    part(selection);
  if (focused) byId(focused)?.focus({ preventScroll: true });
}

// The browser's Back undoes a change. All the letters of one filter count as one.
function changed(kind) {
  const isMore = kind && history.state === kind;
  if (location.hash.slice(1) !== `${state}`)
    history[isMore ? "replaceState" : "pushState"](kind, "", `#${state}`);
  draw();
}

// Fills a menu, and returns the reader's choice if it is still on offer.
function offer(id, names, usual) {
  const choice = [state.get(id), usual, names[0]].find(name => names.includes(name));
  fill(
    id,
    names.map(name => tag("option", { value: name }, name)),
  );
  byId(id).value = choice;
  return choice;
}

const zoomKeys = () => [...state.keys()].filter(key => key === "x" || key.startsWith("y."));

function toggle(key, value, isOn) {
  state.delete(key, value);
  if (isOn) state.append(key, value);
}

async function copy(button) {
  const text = button.previousElementSibling;
  getSelection().selectAllChildren(text); // where the clipboard is refused, Ctrl-C is all that is left to do
  await navigator.clipboard.writeText(text.textContent);
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

function follow(feed) {
  const script = tag("script", { src: `${encodeURIComponent(feed)}?${Date.now()}` });
  script.onload = script.onerror = event => {
    byId("following").textContent =
      event.type === "load"
        ? "following live"
        : "not following; start runs.py report --watch again, and reload";
    script.remove();
    if (event.type === "load") setTimeout(follow, 1000 * FEED_SECONDS, feed);
  };
  document.head.append(script);
}

byId("filter").addEventListener("input", ({ target }) => {
  if (target.value) state.set("filter", target.value);
  else state.delete("filter");
  zoomKeys().forEach(key => state.delete(key));
  clearTimeout(typing);
  typing = setTimeout(changed, 150, "typing");
});

document.addEventListener("change", ({ target }) => {
  if (target.id === "filter") return;
  if (target.dataset.tick)
    JSON.parse(target.dataset.tick).forEach(id => toggle("tick", id, target.checked));
  else if (target.type === "checkbox") toggle(target.id, "1", target.checked);
  else state.set(target.id, target.value);
  // The steps stay as they were zoomed, but the old heights mean nothing on a new axis.
  if (["metric", "log"].includes(target.id))
    zoomKeys()
      .filter(key => key !== "x")
      .forEach(key => state.delete(key));
  changed();
});

document.addEventListener("click", event => {
  const target = event.target.closest("button, a[data-open], summary");
  if (!target || target.closest(".plot")) return;
  const { save, sort, open } = target.dataset;
  if (save) return saveFigure(target.closest(".panel").chart, save);
  if ("copy" in target.dataset) return copy(target);
  event.preventDefault();
  if (target.id === "tick-all") select().listed.forEach(run => toggle("tick", run.id, true));
  if (target.id === "tick-none") state.delete("tick");
  if (target.id === "unzoom") zoomKeys().forEach(key => state.delete(key));
  if (target.matches("summary"))
    toggle("open", target.parentNode.dataset.key, !target.parentNode.open);
  if (open) toggle("open", open, true);
  if (sort && state.get("sort") === `-${sort}`) state.delete("sort");
  else if (sort) state.set("sort", state.get("sort") === sort ? `-${sort}` : sort);
  changed();
  if (open) byId(`run ${open}`).scrollIntoView();
});

addEventListener("hashchange", () => {
  state = new URLSearchParams(location.hash.slice(1));
  arrive();
});

if (document.body.dataset.feed) addEventListener("load", () => follow(document.body.dataset.feed));
