// What is it writing? One step's groups, searched and filtered, and the chosen one's rollouts side by side.

const KINDS = [
  ["train", "trained"],
  ["dropped", "dropped"],
  ["eval", "held-out"],
];
const LISTED = 300;

const scoresOf = (group) => group.rollouts.map((each) => each.score).filter(isNumber);
const spreadOf = (group) => (scoresOf(group).length ? Math.max(...scoresOf(group)) - Math.min(...scoresOf(group)) : 0);

/** Each is a name, and a test of a rollout in its group. */
const FILTERS = {
  "": ["all", () => true],
  signal: ["groups with a signal", (_, group) => spreadOf(group) > 0],
  flat: ["groups with no signal", (_, group) => spreadOf(group) === 0],
  best: ["each group's best", (each, group) => each.score === Math.max(...scoresOf(group))],
  worst: ["each group's worst", (each, group) => each.score === Math.min(...scoresOf(group))],
  truncated: ["truncated", (each) => each.truncated],
  failed: ["with no reward", (each) => !isNumber(each.score)],
  tools: ["with tool calls", (each) => each.tool_calls > 0],
  mixed: ["from several versions", (each) => each.versions > 1],
};
const ORDERS = {
  "": ["as stored", () => 0],
  high: ["highest reward", (group) => -mean(scoresOf(group))],
  low: ["lowest reward", (group) => mean(scoresOf(group))],
  spread: ["widest spread", (group) => -spreadOf(group)],
  long: ["longest", (group) => -Math.max(...group.rollouts.map((each) => each.length))],
};
const optionsOf = (table) => Object.entries(table).map(([value, [text]]) => [value, text]);

/** Gives a function that draws a group as a dot for each rollout, the fuller the higher its score among all these. */
function scoreDots(groups) {
  const scores = groups.flatMap(scoresOf);
  const [low, high] = [scores.reduce((a, b) => Math.min(a, b), 0), scores.reduce((a, b) => Math.max(a, b), 1)];
  const dot = ({ score }) =>
    isNumber(score)
      ? h("span.dot", {
          title: plain(score),
          style: { background: `rgb(31 157 107 / ${(score - low) / (high - low)})` },
        })
      : h("span.dot.failed", { title: "no reward" });
  return (group) => h("span.dots", group.rollouts.map(dot));
}

function groupList(groups, chosen, total) {
  const dots = scoreDots(groups);
  const item = (group) =>
    h(
      `button.item.${group === chosen ? "chosen" : ""}`,
      { id: `group-${group.key}`, onclick: () => go({ group: group.key }) },
      h("span.top", dots(group), h("b", plain(mean(scoresOf(group))))),
      h("span.opening", group.opening || group.prompt_id),
    );
  const more = groups.length > LISTED ? `; the first ${LISTED} are listed` : "";
  return h(
    "nav.list",
    { id: "groups" },
    h("p.hint", `${groups.length < total ? `${groups.length} of ` : ""}${counted(total, "group")}${more}`),
    groups.slice(0, LISTED).map(item),
  );
}

async function groupInFull(run, file, group, shade) {
  const rows = await source.ask(run, "group", { ...file, key: group.key, ...(shade && { tokens: 1 }) });
  if (!rows.length) return empty("This group is no longer stored.");
  const follow = () => go({ view: "follow", prompt: group.prompt_id, dataset: rows[0].dataset });
  const options = { shade, baseline: mean(scoresOf(group)), shown: sharedImages(rows) };
  const kept = rows
    .filter((_, at) => group.kept[at])
    .sort((a, b) => (b.reward?.score ?? -1e300) - (a.reward?.score ?? -1e300));
  return h(
    "div.group",
    promptPanel(run, rows, button("Follow over training", follow, { id: "follow" })),
    h(
      "div.legend.shades",
      choice("shade", "Shade tokens by", SHADES, shade, (shade) => go({ shade })),
      shadeLegend(shade, rows),
    ),
    kept.length < rows.length && h("p.hint", `${kept.length} of this group's ${rows.length} rollouts match.`),
    h(
      "div.cards",
      kept.map((row) => rolloutCard(run, row, options)),
    ),
  );
}

async function groupsView(state, statuses, run) {
  const stored = await source.ask(run, "steps");
  const kinds = KINDS.filter(([kind]) => stored[kind].length);
  if (!kinds.length) {
    const isOff = statuses[run].rollouts_every === 0;
    return {
      node: empty(
        isOff ? "This run stores no rollouts. Set log.rollouts_every to 1 or more." : "No rollouts are stored yet.",
      ),
    };
  }
  const [kind] = kinds.find(([each]) => each === state.kind) ?? kinds[0];
  const step = nearest(stored[kind], state.step);
  const search = state.search ?? "";
  const [[, passes], [, rank]] = [FILTERS[state.filter] ?? FILTERS[""], ORDERS[state.order] ?? ORDERS[""]];
  const all = await source.ask(run, "groups", { kind, step, search });
  const groups = all
    .map((group) => ({ ...group, kept: group.rollouts.map((each) => each.found && passes(each, group)) }))
    .filter((group) => group.kept.includes(true))
    .sort((a, b) => rank(a) - rank(b));
  const isAskedFor = ({ key }) => key === state.group || key.endsWith(`/${state.group}`);
  const chosen = groups.find(isAskedFor) ?? groups[0];
  const isMissing = state.group && !all.some(isAskedFor);

  // A held-out group keeps its number from one evaluation to the next.
  const pick = (step) => go({ step, group: kind === "eval" ? chosen?.key : null });
  const picker = livePicker(stored[kind], step, pick, async () => (await source.ask(run, "steps"))[kind]);
  const onchange = (event) => go({ search: event.target.value });
  const controls = h(
    "div.controls",
    choice("kind", "", kinds, kind, (kind) => go({ kind, group: null })),
    picker.node,
    h("input", {
      id: "search",
      type: "search",
      placeholder: "Search this step",
      value: search,
      onchange,
      onsearch: onchange,
    }),
    choice("filter", "Show", optionsOf(FILTERS), state.filter, (filter) => go({ filter })),
    choice("order", "Order", optionsOf(ORDERS), state.order, (order) => go({ order, group: null })),
  );
  const body = chosen
    ? h("div.split", groupList(groups, chosen, all.length), await groupInFull(run, { kind, step }, chosen, state.shade))
    : empty(`No rollout matches, in the ${counted(all.length, "group")} of step ${step}.`);
  const missing = isMissing && h("p.note.missing", `Group ${state.group} is not among the stored groups of this step.`);
  return { node: h("div", controls, missing, body), step, refresh: picker.refresh };
}
