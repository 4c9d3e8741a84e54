// Where did every group go? The ledger's balance, its course over the steps, and a tile for each recent group.

const ENDS = {
  trained: ["#1f9d6b", "taken into a batch"],
  filtered: ["#b8960c", "rejected by rollout.filter, or skipped"],
  failed: ["#d64545", "too few scored rollouts"],
  expired: ["#8a63d2", "too stale, and drawn again"],
};
const WAITING = {
  completed: ["#2f6fdd", "scored, in the buffer"],
  aborted: ["#e8762c", "interrupted, in the buffer"],
  running: ["#7a8494", "still under way"],
};
const fateColor = (fate) => ENDS[fate]?.[0] ?? WAITING.running[0];

function balance(latest) {
  const terms = Object.entries({ ...ENDS, ...WAITING }).map(([name, [color, meaning]]) => {
    return { name, color, meaning, count: latest[`groups/${name}`] ?? 0 };
  });
  const [drawn, total] = [latest["groups/drawn"] ?? 0, sum(terms.map((each) => each.count))];
  const part = ({ name, color, count }) =>
    count > 0 && h("span", { title: name, style: { background: color, flexGrow: count } });
  const term = ({ name, color, meaning, count }) =>
    h(`div.figure.${count ? "" : "nil"}`, h("span", swatch(color), name), h("b", count.toLocaleString("en")), meaning);
  const verdict = drawn === total ? "and each is accounted for" : `but ${total} are accounted for`;
  return panel(
    `${counted(drawn, "group")} drawn by step ${latest.step}, ${verdict}`,
    h("div.bar", terms.map(part)),
    h("div.terms", terms.map(term)),
  );
}

function ledgerCharts({ steps, series }) {
  const perStep = (totals) =>
    totals.map((total, at) => (total - (totals[at - 1] ?? 0)) / (steps[at] - (steps[at - 1] ?? 0)));
  const draw = (title, terms, change) => {
    const known = Object.entries(terms).filter(([name]) => series[`groups/${name}`]);
    const lines = known.map(([label, [color]]) => ({ label, color, steps, values: change(series[`groups/${label}`]) }));
    return (
      lines.some((line) => line.values.some(Boolean)) &&
      chart(title, lines, { bars: true, onPick: (step) => go({ step }) })
    );
  };
  return h(
    "div.grid.wide",
    draw("Groups that ended in each step", ENDS, perStep),
    draw("Left over after each step", WAITING, (each) => each),
  );
}

function fateTiles(fates, stored) {
  const tile = ({ step, group_id, prompt_id, fate, reason }) => {
    const kind = fate === "trained" ? "train" : "dropped";
    return h("button.tile", {
      title: visible(`Group ${group_id}, ${prompt_id}: ${fate}${reason ? ` (${reason})` : ""}`),
      disabled: !stored[kind].includes(step) || Boolean(reason?.startsWith("skipped,")),
      onclick: () => openGroups({ kind, step, group: group_id }),
      style: { background: fateColor(fate) },
    });
  };
  const row = ({ step, groups, more }) => [
    h("span.hint", `step ${step}`),
    h("div", groups.map(tile), more > 0 && ` and ${more} more`),
  ];
  return h("div.tiles", fates.map(row));
}

function reasonTable(reasons) {
  const row = ({ fate, reason, groups }) =>
    h(
      "tr",
      h("td.number", groups.toLocaleString("en")),
      h("td", swatch(fateColor(fate)), fate),
      h("td.text", reason || "–"),
    );
  return reasons.length ? h("table", reasons.map(row)) : h("p.hint", "No group has been dropped.");
}

async function ledgerView(state, statuses, run) {
  const steps = (await recordedSteps(run, statuses[run])).slice(1);
  if (!steps.length) return { node: empty("No step has ended yet. The ledger will appear here.") };
  const step = nearest(steps, state.step);
  const [curves, reasons, stored, fates] = await Promise.all([
    ...["curves", "reasons", "steps"].map((route) => source.ask(run, route)),
    source.ask(run, "fates", { step }),
  ]);
  const controls = h(
    "div.controls",
    stepPicker(steps, step, (step) => go({ step })),
    zoomedTo() && zoomControl(),
  );
  const node = h(
    "div.group",
    balance(statuses[run].latest),
    ledgerCharts(curves.train),
    h(
      "div.grid.wide",
      panel(["A tile for each group", h("span.hint", "Click one to read it.")], controls, fateTiles(fates, stored)),
      panel("Why groups were dropped, over the whole run", reasonTable(reasons)),
    ),
  );
  return { node: h("div", otherStepNote(state.step, step), node) };
}
