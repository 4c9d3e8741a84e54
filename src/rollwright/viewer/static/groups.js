// What is it writing? One step's groups, searched and filtered, and the chosen one's rollouts side by side.

const KINDS = [
  ["train", "trained"],
  ["dropped", "dropped"],
  ["eval", "held-out"],
];
const LISTED = 300;

const scoresOf = (group) => group.rollouts.map((each) => each.score).filter(isNumber);
const spreadOf = (group) => (scoresOf(group).length ? Math.max(...scoresOf(group)) - Math.min(...scoresOf(group)) : 0);
/** As in the advantages, a spread that is only rounding gives no signal. */
const hasSignal = (group) => spreadOf(group) > 1e-12 * Math.max(1, ...scoresOf(group).map(Math.abs));

/** Each is a name, and a test of a rollout in its group. */
const FILTERS = {
  "": ["all", () => true],
  signal: ["groups with a signal", (_, group) => hasSignal(group)],
  flat: ["groups with no signal", (_, group) => scoresOf(group).length > 0 && !hasSignal(group)],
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
/** The filters and orders that need no reward and no sampling, and so apply to demonstrations. */
const forDemonstrations = (table) =>
  Object.fromEntries(Object.entries(table).filter(([value]) => ["", "tools", "long"].includes(value)));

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
  return (group) => !group.is_demonstration && h("span.dots", group.rollouts.map(dot));
}

function groupList(groups, chosen, total) {
  const dots = scoreDots(groups);
  const item = (group) =>
    h(
      `button.item.${group === chosen ? "chosen" : ""}`,
      { id: `group-${group.key}`, onclick: () => go({ group: group.key }) },
      group.is_demonstration
        ? h("b", counted(group.rollouts[0].length, "token"))
        : h("span.top", dots(group), h("b", plain(mean(scoresOf(group))))),
      h("span.preview", group.preview || group.prompt_id),
    );
  const more = groups.length > LISTED ? `; the first ${LISTED} are listed` : "";
  return h(
    "nav.list",
    { id: "groups" },
    h("p.hint", `${groups.length < total ? `${groups.length} of ` : ""}${counted(total, "group")}${more}`),
    groups.slice(0, LISTED).map(item),
  );
}

async function groupInFull(run, file, group, state) {
  const isSampled = !group.is_demonstration;
  const shade = isSampled && state.shade;
  const rows = await source.ask(run, "group", { ...file, key: group.key, ...(shade && { tokens: 1 }) });
  if (!rows.length) return empty("This group is no longer stored.");
  const follow = () => go({ view: "follow", prompt: group.prompt_id, dataset: rows[0].dataset });
  const options = { shade, baseline: mean(scoresOf(group)), shown: sharedImages(rows) };
  const kept = rows
    .filter((_, at) => group.kept[at])
    .sort((a, b) => (b.reward?.score ?? -1e300) - (a.reward?.score ?? -1e300));
  const node = h(
    "div.group",
    promptPanel(run, rows, isSampled && button("Follow over training", follow, { id: "follow" })),
    isSampled &&
      h(
        "div.legend.shades",
        choice("shade", "Shade tokens by", SHADES, shade, (shade) => go({ shade })),
        shadeLegend(shade, rows),
      ),
    kept.length < rows.length && h("p.hint", `${kept.length} of this group's ${rows.length} rollouts match.`),
    h(
      isSampled ? "div.cards" : "div",
      kept.map((row) => rolloutCard(run, row, options)),
    ),
  );
  if (state.search) markMatches(node, state.search, state.scope);
  return node;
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
  const [kind, kindName] = kinds.find(([each]) => each === state.kind) ?? kinds[0];
  const step = nearest(stored[kind], state.step);
  const { search = "", scope = "" } = state;
  const all = await source.ask(run, "groups", { kind, step, search, scope });
  const [filters, orders] = all[0]?.is_demonstration ? [FILTERS, ORDERS].map(forDemonstrations) : [FILTERS, ORDERS];
  const [[, passes], [, rank]] = [filters[state.filter] ?? filters[""], orders[state.order] ?? orders[""]];
  const sets = [...new Set(all.map((group) => group.dataset))];
  const groups = all
    .filter((group) => group.dataset === state.set || !sets.includes(state.set))
    .map((group) => ({ ...group, kept: group.rollouts.map((each) => each.found && passes(each, group)) }))
    .filter((group) => group.kept.includes(true))
    .sort((a, b) => rank(a) - rank(b));
  const isAskedFor = ({ key }) => key === state.group || key.endsWith(`/${state.group}`);
  const chosen = groups.find(isAskedFor) ?? groups[0];

  // Each control also takes in what has been typed into the search box.
  const change = (changes) => go({ kind, search: box.value, ...changes });
  const box = searchBox(search, change);
  // A held-out group keeps its number from one evaluation to the next.
  const pick = (step) => change({ step, group: kind === "eval" ? chosen?.key : null });
  const picker = livePicker(stored[kind], step, pick, async () => (await source.ask(run, "steps"))[kind]);
  const setOptions = [["", "all sets"], ...sets.map((set) => [set, set])];
  const controls = h(
    "div.controls",
    choice("kind", "", kinds, kind, (kind) => change({ kind, set: null, group: null })),
    sets.length > 1 && choice("set", "", setOptions, state.set, (set) => change({ set, group: null })),
    picker.node,
    h("span.picker", box, choice("scope", "in", SCOPES, scope, (scope) => change({ scope }))),
    choice("filter", "Show", optionsOf(filters), state.filter, (filter) => change({ filter })),
    choice("order", "Order", optionsOf(orders), state.order, (order) => change({ order, group: null })),
  );
  const askedKind = KINDS.find(([each]) => each === state.kind && each !== kind);
  const notes = [
    askedKind && absence(`any ${askedKind[1]} rollouts`, `These are the ${kindName} ones.`),
    kind === "eval" && state.set && !sets.includes(state.set) && absence(`rollouts of ${state.set}`, ""),
    otherStepNote(state.step, step),
    state.group && !all.some(isAskedFor) && absence(`group ${state.group} in this step`, ""),
  ];
  const body = chosen
    ? h("div.split", groupList(groups, chosen, all.length), await groupInFull(run, { kind, step }, chosen, state))
    : empty(`No rollout matches, in the ${counted(all.length, "group")} of step ${step}.`);
  return { node: h("div", controls, notes, body), step, refresh: picker.refresh };
}
