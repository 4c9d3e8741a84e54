// The frame: the state in the address, the header and warnings, and keeping up with live runs.

/**
 * A view gives a `node`. One that is read at length also gives the `step` that it shows, and a `refresh` that takes
 * in new steps without drawing it anew.
 */
const VIEWS = new Map([
  ["curves", ["Curves", curvesView]],
  ["groups", ["Groups", groupsView]],
  ["follow", ["Prompt", followView]],
  ["ledger", ["Ledger", ledgerView]],
  ["timeline", ["Timeline", timelineView]],
]);
const POLL_MILLISECONDS = 2000;

let statuses = [];
let current = {};
let renders = 0;
let pollError = null;

const inAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const runNamed = (name) => statuses.findIndex((each) => each.name === name);

/** The address names its run, since the folders may come in another order next time. Here `run` is its index. */
function readState() {
  const state = inAddress();
  return { ...state, view: VIEWS.has(state.view) ? state.view : "curves", run: Math.max(0, runNamed(state.run)) };
}

function go(changes) {
  const state = readState();
  if (!changes.view) state.step = current.step ?? state.step; // the step on show stays, though later ones have come
  if ("step" in changes || "run" in changes) state.group = state.times = null;
  Object.assign(state, changes);
  state.run = statuses[state.run].name;
  const kept = Object.entries(state).filter(([, value]) => value != null && value !== "");
  const address = new URLSearchParams(kept);
  address.sort();
  if (`#${address}` !== location.hash) history.pushState(null, "", `#${address}`);
  render();
}

/** Opens a step's groups from another view. An earlier search or filter might hide them, and is cleared. */
const openGroups = (place) => go({ view: "groups", search: null, filter: null, set: null, ...place });

function livePicker(steps, step, pick, stepsNow) {
  const node = h("span", stepPicker(steps, step, pick));
  async function refresh(statuses) {
    const now = await stepsNow(statuses);
    if (now.includes(step)) keepingPlace(() => node.replaceChildren(stepPicker(now, step, pick)));
    else await render(); // a resume has rolled it back
  }
  return { node, refresh };
}

function keepingPlace(change) {
  const [focused, scrolled] = [document.activeElement?.id, document.getElementById("groups")?.scrollTop];
  change();
  document.getElementById("groups")?.scrollTo(0, scrolled ?? 0);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

function drawFrame() {
  const state = readState();
  const tabs = [...VIEWS].filter(([view]) => view !== "follow" || state.prompt);
  const tab = ([view, [title]]) =>
    h(`button.tab.${view === state.view ? "chosen" : ""}`, { id: `tab-${view}`, onclick: () => go({ view }) }, title);
  const picks = statuses.length > 1 && state.view !== "curves";
  const chip = ({ name, model, mode, step, steps, training }, run) =>
    h(
      `${picks ? "button" : "span"}.run.${picks && run === state.run ? "chosen" : ""}`,
      picks ? { id: `run-${run}`, onclick: () => go({ run }) } : {},
      statuses.length > 1 && swatch(colorAt(run)),
      h("b", name),
      h(
        "span.hint",
        [statuses.length === 1 && model, `step ${step}${steps ? ` of ${steps}` : ""}`].filter(Boolean).join(" · "),
      ),
      mode && h("span.flag", mode),
      training && h("span.live", "training"),
    );
  const warnings = statuses.flatMap(({ name, warnings }, run) =>
    picks && run !== state.run
      ? []
      : warnings.map(({ text }) => h("p.warning", statuses.length > 1 && h("b", `${name}: `), withSettings(text))),
  );
  const notes = statuses
    .filter((each) => each.left_out)
    .map(({ name, left_out }) => h("p.note", h("b", `${name}: `), left_out));
  const named = inAddress().run;
  if (named && runNamed(named) < 0 && state.view !== "curves") {
    notes.push(h("p.note", `The address names the run ${named}, which is not open. This is ${statuses[0].name}.`));
  }
  const lost = pollError ? [h("p.warning", `This page is no longer live, and keeps trying. ${pollError}`)] : [];
  document.title = visible(`${statuses.map((each) => each.name).join(", ")} – Rollwright`);
  keepingPlace(() => {
    document
      .querySelector("header")
      .replaceChildren(h("h1", "Rollwright"), h("nav", tabs.map(tab)), h("div.runs", statuses.map(chip)));
    document.getElementById("notices").replaceChildren(...lost, ...warnings, ...notes);
  });
}

const withSettings = (text) =>
  text.split(/\b([a-z]+\.[a-z_]{2,})\b/).map((part, at) => (at % 2 ? h("code", part) : part));

async function render() {
  const [state, turn, main] = [readState(), ++renders, document.querySelector("main")];
  drawFrame();
  main.ariaBusy = "true";
  const view = await VIEWS.get(state.view)[1](state, statuses, state.run).catch((error) => {
    return { node: h("p.warning.broken", `This view cannot be shown: ${error.message}`) };
  });
  if (turn !== renders) return; // a later one has overtaken it
  current = view;
  showTip(null, null);
  keepingPlace(() => main.replaceChildren(view.node));
  dropOldCharts();
  main.ariaBusy = "false";
}

async function poll() {
  const before = JSON.stringify([statuses, pollError]);
  try {
    const news = await source.statuses();
    // Drawing anew would close a list that is open, or swallow a click or a drag, so the news waits.
    const isChoosing = CSS.supports("selector(:open)") && document.querySelector("select:open");
    const isBusy = isChoosing || document.body.matches(":active");
    if (!isBusy || !statuses.length) [statuses, pollError] = [news, null];
    if (JSON.stringify([statuses, pollError]) !== before) {
      drawFrame();
      await (current.refresh?.(statuses) ?? render());
    }
  } catch (error) {
    pollError = error.message;
    drawFrame();
  }
  if (!EXPORTED) setTimeout(poll, POLL_MILLISECONDS);
}

addEventListener("popstate", render);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
poll();
