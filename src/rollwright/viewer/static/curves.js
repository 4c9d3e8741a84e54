// Is it learning? The headline figures and the curves, with all runs overlaid.

const DASHES = [undefined, [6, 4], [2, 3], [10, 3, 2, 3]];
const HELD_OUT = "held-out ";

/** A panel draws each metric that its pattern matches, and is left out if there is none, or no run of its `mode`. */
const PANELS = [
  ["Loss", /^loss$|^held-out loss /],
  ["Reward", /^reward\/mean$|^held-out reward\/mean /],
  ["KL to the teacher", /^loss\/teacher_kl$/],
  ["Held-out accuracy", /^held-out accuracy /, { format: percent }],
  ["Accuracy in training", /^accuracy$|^source\/.*\/accuracy$/, { format: percent }],
  ["Parts of the reward", /^reward\/parts\//],
  ["Length in tokens", /^response\/(mean|max)_length$/, { fromZero: true }],
  ["Truncated", /^response\/truncated$/, { format: percent, fromZero: true }],
  ["Groups with no signal", /^reward\/no_signal$/, { format: percent, fromZero: true }],
  ["Entropy", /^policy\/entropy$/, { fromZero: true }],
  ["Gradient norm", /^optim\/grad_norm$/, { fromZero: true, mode: "supervised" }],
  ["Learning rate", /^optim\/lr$/, { fromZero: true, smooth: false, mode: "supervised" }],
  ["Turns and tool calls", /^agent\/(turns|tool_calls)$/, { fromZero: true }],
  ["Mismatch of sampler and learner", /^mismatch\/(k3_kl|max_abs)$/, { fromZero: true, smooth: false }],
  ["Staleness in versions", /^staleness\/(mean|max)$/, { fromZero: true }],
  ["Tokens a second", /^tokens\/per_second$/, { fromZero: true }],
  ["Time of a step", /^time\/(step|rollout|learn|publish)$/, { format: seconds, fromZero: true }],
  ["Memory", /^memory\/(peak_bytes$|process\/|device\/)/, { format: bytes, fromZero: true, smooth: false }],
];

const heldOutName = (key, set) => `${HELD_OUT}${key} (${set})`;

/** A run's metrics by name. Those of its evaluations have their `set`. */
function metricsOf({ train, held_out }) {
  const of = ({ steps, series }, set) =>
    Object.entries(series).map(([key, values]) => [set ? heldOutName(key, set) : key, { steps, values, set }]);
  return new Map([...of(train), ...Object.entries(held_out).flatMap(([set, table]) => of(table, set))]);
}

/** A metric that is added by itself is drawn as in its panel, if it has one. */
function chartOptions(name) {
  const { mode, ...options } = PANELS.find(([, pattern]) => pattern.test(name))?.[2] ?? {};
  if (name.startsWith("memory/")) return { format: bytes, ...options };
  return { format: name.startsWith("time/") ? seconds : name === "flops/utilisation" ? percent : plain, ...options };
}

/** What is left to say under a standard panel's title. */
function shortName(name) {
  if (["loss", "reward/mean", "accuracy"].includes(name)) return "training";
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
      return [{ label, run: index, ...style, ...metrics.get(name) }];
    }),
  );
}

const valuesOf = (run, name) => run.metrics.get(name)?.values.filter(isNumber) ?? [];
const unscored = (count) => count > 0 && h("span", `${counted(Math.round(count), "rollout")} not scored`);

/** A count's total over the last few points. Each point is a mean, over the steps since the point before it. */
function recentTotal(run, name, points) {
  const { steps = [], values = [] } = run.metrics.get(name) ?? {};
  return sum(values.map((each, at) => (each ?? 0) * (steps[at] - (steps[at - 1] ?? 0))).slice(-points));
}

/** From the mean of a run's first few points to that of its last few. `failures` names a metric that counts them. */
function trainingFigure(run, title, name, failures) {
  const values = valuesOf(run, name);
  const reach = Math.max(1, Math.min(10, Math.floor(values.length / 4)));
  const [first, last] = [values.slice(0, reach), values.slice(-reach)].map((each) => plain(mean(each)));
  return (
    values.length > 0 &&
    h(
      "div.figure",
      { title: `The mean of the first and of the last ${counted(reach, "point")}` },
      title,
      h("b", values.length > 1 ? `${first} → ${last}` : last),
      unscored(recentTotal(run, failures, reach)),
    )
  );
}

/** From a set's first evaluation to its latest, with the size of the sample and the errors that the run worked out. */
function heldOutFigure(run, set, latest) {
  const key = ["loss", "accuracy", "reward/mean"].find((each) => isNumber(latest[each]));
  if (!key) return null;
  const [name, format] = [key.replace("/mean", ""), key === "accuracy" ? percent : plain];
  const values = valuesOf(run, heldOutName(key, set));
  const error = (of) => (isNumber(latest[`${of}_stderr`]) ? ` ±${format(latest[`${of}_stderr`])}` : "");
  const [change, since] = [latest[`${name}_change`], ` since step ${latest.change_since}`];
  return h(
    "div.figure.held-out",
    { title: "The first and the latest evaluation. ± is one standard error." },
    `Held-out ${name}${Object.keys(run.heldOut).length > 1 ? ` (${set})` : ""}`,
    h("span", h("b", values.length > 1 && `${format(values[0])} → `, format(latest[key])), error(name)),
    isNumber(latest.prompts) && h("span", `${counted(latest.prompts, "prompt")}, at step ${latest.step}`),
    isNumber(change) && h("span", change < 0 ? "" : "+", format(change), error(`${name}_change`), since),
    unscored(latest["reward/failures"]),
  );
}

function headlines(run, alone) {
  const spent = (name) => sum(valuesOf(run, `time/${name}`));
  const share = (title, name) =>
    h("div.figure", title, h("b", `${Math.round((100 * spent(name)) / spent("step"))}%`));
  return h(
    "div.headlines",
    !alone && h("div.figure", "Run", h("b", swatch(colorAt(run.index)), run.name)),
    trainingFigure(run, "Loss", "loss"),
    trainingFigure(run, "Reward", "reward/mean", "reward/failures"),
    trainingFigure(run, "KL to the teacher", "loss/teacher_kl"),
    Object.entries(run.heldOut).map(([set, { latest }]) => heldOutFigure(run, set, latest)),
    trainingFigure(run, "Length in tokens", "response/mean_length"),
    spent("step") > 0 && [
      h("div.figure", "A step takes", h("b", seconds(mean(valuesOf(run, "time/step"))))),
      run.mode === "supervised"
        ? share("Of that, learning", "learn")
        : [share("Of that, sampling", "rollout"), share("and learning", "learn")],
    ],
  );
}

async function curvesView(state, statuses) {
  const tables = await Promise.all(statuses.map((_, index) => source.ask(index, "curves")));
  const runs = statuses.map(({ name, mode }, index) => {
    return { name, mode, index, metrics: metricsOf(tables[index]), heldOut: tables[index].held_out };
  });
  const names = [...new Set(runs.flatMap((run) => [...run.metrics.keys()]))];
  if (!names.length) return { node: empty("No step has ended yet. The curves will appear here.") };

  const [smooth, added] = [state.raw !== "1", state.add ? state.add.split("\n") : []];
  const onPick = (step, { run, set }) => openGroups({ run, kind: set ? "eval" : "train", set, step });
  const draw = (title, own, { nameOf = shortName, ...options }) =>
    chart(title, linesOf(runs, own, nameOf), { smooth, onPick, ...options });
  const setAdded = (list) => go({ add: list.join("\n") });
  const chosen = added
    .filter((name) => names.includes(name))
    .map((name) => {
      const remove = button("Remove", () => setAdded(added.filter((each) => each !== name)));
      return draw([name, remove], [name], { ...chartOptions(name), nameOf: () => "value" });
    });
  const standard = PANELS.map(([title, pattern, { mode, ...options } = {}]) => {
    const own = names.filter((name) => pattern.test(name));
    return own.length > 0 && (!mode || runs.some((run) => run.mode === mode)) && draw(title, own, options);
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
