// Is it learning? The headline figures and the curves, with all runs overlaid.

const DASHES = [undefined, [6, 4], [2, 3], [10, 3, 2, 3]];
const HELD_OUT = "held-out ";

/** A panel draws each metric that its pattern matches, and is left out if there is none. */
const PANELS = [
  ["Reward", /^reward\/mean$|^held-out reward\/mean /],
  ["Held-out accuracy", /^held-out accuracy /, { format: percent, kind: "eval" }],
  ["Accuracy in training", /^accuracy$|^source\/.*\/accuracy$/, { format: percent }],
  ["Parts of the reward", /^reward\/parts\//],
  ["Length in tokens", /^response\/(mean|max)_length$/, { fromZero: true }],
  ["Truncated", /^response\/truncated$/, { format: percent, fromZero: true }],
  ["Groups with no signal", /^reward\/no_signal$/, { format: percent, fromZero: true }],
  ["Entropy", /^policy\/entropy$/, { fromZero: true }],
  ["Turns and tool calls", /^agent\/(turns|tool_calls)$/, { fromZero: true }],
  ["Mismatch of sampler and learner", /^mismatch\/(k3_kl|max_abs)$/, { fromZero: true, smooth: false }],
  ["Staleness in versions", /^staleness\/(mean|max)$/, { fromZero: true }],
  ["Tokens generated a second", /^tokens\/per_second$/, { fromZero: true }],
  ["Time of a step", /^time\/(step|rollout|learn|publish)$/, { format: seconds, fromZero: true }],
  ["Memory", /^memory\/(peak_bytes$|process\/|device\/)/, { format: bytes, fromZero: true, smooth: false }],
];

/** A run's metrics by name, those of its evaluations too. */
function metricsOf({ train, held_out }) {
  const of = (table, name) =>
    Object.entries(table.series).map(([key, values]) => [name(key), { steps: table.steps, values }]);
  const evaluated = Object.entries(held_out).flatMap(([set, table]) =>
    of(table, (key) => `${HELD_OUT}${key} (${set})`),
  );
  return new Map([...of(train, (key) => key), ...evaluated]);
}

function formatOf(name) {
  if (name.startsWith("memory/")) return bytes;
  return name.startsWith("time/") ? seconds : name === "flops/utilisation" ? percent : plain;
}

/** What is left to say under a standard panel's title. */
function shortName(name) {
  if (name === "reward/mean" || name === "accuracy") return "training";
  if (name.startsWith(HELD_OUT)) return name.replace(/ \S+ /, " ").replace(" (holdout)", "");
  return name.replace(/^(reward\/parts|\w+)\//, "");
}

/** With several runs a colour is a run and a dash a metric. With one, a colour is a metric. */
function linesOf(runs, names, nameOf) {
  return runs.flatMap(({ metrics, index, name: run }) =>
    names.flatMap((name, at) => {
      if (!metrics.has(name)) return [];
      const short = nameOf(name);
      const label = runs.length === 1 ? short : names.length === 1 ? run : `${run}: ${short}`;
      const style =
        runs.length === 1 ? { color: colorAt(at) } : { color: colorAt(index), dash: DASHES[at % DASHES.length] };
      return [{ label, ...style, ...metrics.get(name) }];
    }),
  );
}

function headlines(run, alone) {
  const valuesOf = (name) => run.metrics.get(name)?.values.filter(isNumber) ?? [];
  function change(title, name, format, most) {
    const values = valuesOf(name);
    const reach = Math.max(1, Math.min(most, Math.floor(values.length / 4)));
    const [first, last] = [values.slice(0, reach), values.slice(-reach)].map((each) => format(mean(each)));
    const hint = `The mean of the first and of the last ${counted(reach, "point")}`;
    const failures = valuesOf(name.replace(/reward\/mean|accuracy/, "reward/failures"));
    const unscored = sum(failures.slice(-reach));
    const caveat = unscored > 0 ? ` (${counted(Math.round(unscored), "rollout")} not scored)` : "";
    return (
      values.length > 0 &&
      h("div.figure", { title: hint }, title + caveat, h("b", values.length > 1 ? `${first} → ${last}` : last))
    );
  }
  const sets = [...run.metrics.keys()].filter((name) => name.startsWith(`${HELD_OUT}accuracy (`));
  const spent = (name) => sum(valuesOf(`time/${name}`));
  const share = (name) => `${Math.round((100 * spent(name)) / spent("step"))}%`;
  return h(
    "div.headlines",
    !alone && h("div.figure", "Run", h("b", swatch(colorAt(run.index)), run.name)),
    change("Reward", "reward/mean", plain, 10),
    sets.map((name) => change(sets.length > 1 ? name : "Held-out accuracy", name, percent, 1)),
    change("Length in tokens", "response/mean_length", plain, 10),
    spent("step") > 0 && [
      h("div.figure", "A step takes", h("b", seconds(mean(valuesOf("time/step"))))),
      h("div.figure", "Of that, sampling", h("b", share("rollout"))),
      h("div.figure", "and learning", h("b", share("learn"))),
    ],
  );
}

async function curvesView(state, statuses) {
  const tables = await Promise.all(statuses.map((_, index) => source.ask(index, "curves")));
  const runs = statuses.map(({ name }, index) => ({ name, index, metrics: metricsOf(tables[index]) }));
  const names = [...new Set(runs.flatMap((run) => [...run.metrics.keys()]))];
  if (!names.length) return { node: empty("No step has ended yet. The curves will appear here.") };

  const [smooth, added] = [state.raw !== "1", state.add ? state.add.split("\n") : []];
  const draw = (title, own, { kind = "train", nameOf = shortName, ...options } = {}) => {
    const onPick = (step) => go({ view: "groups", kind, step });
    return chart(title, linesOf(runs, own, nameOf), { smooth, onPick, ...options });
  };
  const setAdded = (list) => go({ add: list.join("\n") });
  const chosen = added
    .filter((name) => names.includes(name))
    .map((name) => {
      const remove = button("Remove", () => setAdded(added.filter((each) => each !== name)));
      const kind = name.startsWith(HELD_OUT) ? "eval" : "train";
      return draw([name, remove], [name], { format: formatOf(name), kind, nameOf: () => "value" });
    });
  const standard = PANELS.map(([title, pattern, options]) => {
    const own = names.filter((name) => pattern.test(name));
    return own.length > 0 && draw(title, own, options);
  });
  const offered = [
    ["", "any metric…"],
    ...names
      .filter((name) => !added.includes(name))
      .sort()
      .map((name) => [name, name]),
  ];
  const width = Math.max(...tables.map((table) => table.train.width));
  const canSmooth = tables.some((table) => table.train.steps.length >= 40);
  const toggle = h("input", {
    id: "smooth",
    type: "checkbox",
    checked: smooth,
    onchange: () => go({ raw: smooth ? 1 : null }),
  });
  const controls = h(
    "div.controls",
    choice("add", "Add a chart of", offered, "", (name) => setAdded([name, ...added])),
    canSmooth && h("label", toggle, "Smooth"),
    zoomControl(),
    width > 1 && h("span.hint", `A point stands for up to ${width} steps.`),
  );
  return {
    node: h(
      "div",
      runs.map((run) => headlines(run, runs.length === 1)),
      controls,
      h("div.grid", chosen, standard),
    ),
  };
}
