// Where does the time go? One step, with a row for each phase's track and for each rollout.

const SPAN_COLORS = new Map(
  Object.entries({
    queued: "#b4bbc6",
    prefill: "#8a63d2",
    decode: "#2f6fdd",
    paused: "#e3cf86",
    tool: "#e8762c",
    reward: "#1f9d6b",
    rollout: "#2f6fdd",
    learn: "#c9459a",
    publish: "#b8960c",
    probe: "#8a63d2",
    other: "#b4bbc6",
    evaluate: "#1ba3b8",
    save: "#7a8494",
    survey: "#8a63d2",
    "forward and backward": "#c9459a",
    optimizer: "#d64545",
  }),
);
const OTHER_COLORS = ["#a0623c", "#0f766e", "#6b8e23", "#9d174d", "#475569"];
const [GUTTER, PHASE_HEIGHT, AXIS_HEIGHT] = [112, 22, 20];

const spanColor = (name) =>
  SPAN_COLORS.get(name) ?? OTHER_COLORS[sum([...name].map((each) => each.codePointAt(0))) % OTHER_COLORS.length];

/** Each name's seconds within the step, summed over the rows and divided by `among`. */
function spanLegend(title, rows, among) {
  const totals = new Map();
  for (const [name, start, end] of rows.flatMap((row) => row.spans)) {
    totals.set(name, (totals.get(name) ?? 0) + Math.max(0, end - Math.max(0, start)));
  }
  const entry = ([name, total]) => h("span", swatch(spanColor(name)), name, h("b", seconds(total / among)));
  return (
    rows.length > 0 &&
    h(
      "div.legend",
      h("span.lead", title),
      [...totals]
        .sort((a, b) => b[1] - a[1])
        .slice(0, 12)
        .map(entry),
    )
  );
}

/** Splits the loop's outermost spans into the step's and the later ones. What none covers in the step is "other". */
function splitLoop(spans, stepSeconds) {
  const [during, after] = [[], []];
  let [covered, timed] = [0, 0];
  for (const span of spans) {
    const [, start, end] = span;
    if (end <= covered) continue;
    covered = end;
    const isDuring = (start + end) / 2 < stepSeconds;
    (isDuring ? during : after).push(span);
    if (isDuring) timed += end - start;
  }
  if (stepSeconds - timed >= 5e-4) during.push(["other", 0, stepSeconds - timed]);
  return [during, after].map((spans) => (spans.length ? [{ spans }] : []));
}

function paintAxis(pen, [from, to], x, height, labelled) {
  const rough = (to - from) / 10;
  const gap = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  for (const tick of range(Math.ceil(from / gap), Math.floor(to / gap)).map((each) => each * gap)) {
    pen.fillStyle = themed("--line");
    pen.fillRect(Math.round(x(tick)), 0, 1, height);
    pen.fillStyle = themed("--faint");
    if (labelled) pen.fillText(`${+tick.toPrecision(8)} s`, x(tick) + 4, AXIS_HEIGHT / 2);
  }
}

/** A canvas of rows. `shown` is the pair of times at its edges, and a drag gives another to `zoom`. */
function drawTracks(rows, { rowHeight, top = 0, shown, zoom, onPick }) {
  const height = top + Math.ceil(rows.length * rowHeight);
  const canvas = h("canvas.tracks", { style: { height: `${height}px`, cursor: onPick ? "pointer" : "" } });
  const timeAt = (left) => shown[0] + ((left - GUTTER) / (canvas.clientWidth - GUTTER)) * (shown[1] - shown[0]);
  const rowAt = (event) => rows[Math.floor((event.offsetY - top) / rowHeight)];
  const groupOf = (track) => track.replace(/\.\d+/, "");
  let pressed = null;

  function paint(draggedTo) {
    const [width, pen] = [canvas.clientWidth, canvas.getContext("2d")];
    const x = (time) => GUTTER + ((time - shown[0]) / (shown[1] - shown[0])) * (width - GUTTER);
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "11px system-ui", textBaseline: "middle" });
    paintAxis(pen, shown, x, height, top > 0);
    const [faint, gap] = [themed("--faint"), rowHeight > 12 ? 3 : rowHeight >= 4 ? 1 : 0];
    let labelled = -Infinity;
    rows.forEach(({ track, spans }, at) => {
      const y = top + at * rowHeight;
      const label = rowHeight >= 12 || top ? track : groupOf(track).replace("rollout", "group");
      if (y - labelled >= 12 && (rowHeight >= 12 || groupOf(rows[at - 1]?.track ?? "") !== groupOf(track))) {
        pen.fillStyle = faint;
        pen.fillText(visible(label), 0, (labelled = y) + Math.max(6, (rowHeight - gap) / 2), GUTTER - 8);
      }
      const seen = spans.filter(([, start, end]) => end >= shown[0] && start <= shown[1]);
      // The longest first, or a span of less than a pixel would be painted over by the next.
      for (const [name, start, end] of seen.sort((a, b) => b[2] - b[1] - (a[2] - a[1]))) {
        // Whole pixels, or a short span would be blended into its neighbours.
        const left = Math.round(Math.max(GUTTER, x(start)));
        const size = Math.round(Math.min(width, x(end))) - left;
        pen.fillStyle = spanColor(name);
        pen.fillRect(left, y, Math.max(1, size - (top ? 1 : 0)), rowHeight - gap);
        pen.fillStyle = "#fff";
        if (top && size > pen.measureText(name).width + 10)
          pen.fillText(visible(name), left + 5, y + (rowHeight - gap) / 2);
      }
    });
    pen.fillStyle = "#8884";
    if (isNumber(draggedTo)) pen.fillRect(pressed, 0, draggedTo - pressed, height);
  }

  function describe(event) {
    const [row, time, slack] = [rowAt(event), timeAt(event.offsetX), timeAt(2) - timeAt(0)];
    const under = row?.spans.filter(([, start, end]) => start - slack <= time && time <= end + slack) ?? [];
    const details = (args) =>
      Object.entries(args)
        .map(([key, value]) => `, ${key} ${value}`)
        .join("");
    return (
      row &&
      [
        row.track,
        ...under.slice(-6).map(([name, start, end, args]) => `${name}: ${seconds(end - start)}${details(args)}`),
      ].join("\n")
    );
  }

  canvas.onpointerdown = (event) => {
    pressed = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => (pressed == null ? showTip(event, describe(event)) : paint(event.offsetX));
  canvas.onpointerleave = (event) => showTip(event, null);
  canvas.onpointerup = (event) => {
    const ends = [pressed ?? event.offsetX, event.offsetX].sort((a, b) => a - b);
    pressed = null;
    if (ends[1] - ends[0] > 5) zoom(ends.map(timeAt));
    else if (rowAt(event)) onPick?.(rowAt(event));
  };
  new ResizeObserver(() => canvas.clientWidth && paint()).observe(canvas);
  return canvas;
}

function timelinePanel({ step_seconds, phases, rollouts, rollouts_left_out }, run, step, times) {
  const end = [...phases, ...rollouts]
    .flatMap((row) => row.spans)
    .reduce((last, span) => Math.max(last, span[2]), step_seconds ?? 1e-3);
  const shown = times ?? [0, end];
  const whole = button("Show the whole step", () => go({ times: null }), { id: "unzoom", disabled: !times });
  const zoom = ([from, to]) => go({ times: rangeText([from, Math.max(to, from + 1e-4)], 5) });
  const isHeldOut = ({ track }) => track.startsWith("evaluation");
  async function onPick(row) {
    const [, number, set] = row.track.match(/ (\d+)\.\d+(?: of (.*))?/s);
    const group = set ? `${set}/${number}` : number;
    const place = isHeldOut(row) ? { kind: "eval" } : await source.ask(run, "place", { step, group });
    openGroups({ kind: "train", step, ...place, group });
  }
  const rowHeight = Math.max(
    1,
    Math.min(16, Math.max(3, Math.floor(620 / rollouts.length)), Math.floor(6000 / rollouts.length)),
  );
  const upper = drawTracks(phases, { rowHeight: PHASE_HEIGHT, top: AXIS_HEIGHT, shown, zoom });
  const lower = drawTracks(rollouts, { rowHeight, shown, zoom, onPick });
  const [training, heldOut] = [rollouts.filter((row) => !isHeldOut(row)), rollouts.filter(isHeldOut)];
  const learners = phases.filter((row) => row.track.startsWith("learner"));
  const publishers = phases.filter((row) => row.track === "publisher");
  const left = rollouts_left_out ? `, and ${rollouts_left_out} more that are left out` : "";
  const countOf = (rows, noun) => (rows.length ? `, ${counted(rows.length, noun)}` : "");
  const count = countOf(training, "rollout") + countOf(heldOut, "held-out rollout") + left;
  const [during, after] = splitLoop(phases.find((row) => row.track === "loop")?.spans ?? [], step_seconds ?? 0);
  return panel(
    [`${step ? `Step ${step}` : "The start"}: ${seconds(step_seconds ?? end)}${count}`, whole],
    spanLegend("The step", during, 1),
    spanLegend(during.length ? "After the step" : "The loop", after, 1),
    spanLegend("Mean of the learners", learners, learners.length),
    spanLegend("The publisher", publishers, publishers.length),
    spanLegend("Mean of the rollouts", training, training.length),
    spanLegend("Mean of the held-out", heldOut, heldOut.length),
    h(`div.phases.${phases.length <= 6 ? "pinned" : ""}`, upper),
    lower,
  );
}

async function timelineView(state, statuses, run) {
  const steps = await recordedSteps(run, statuses[run]);
  const isEmpty = ({ phases, rollouts }) => !phases.length && !rollouts.length;
  let step = nearest(steps, state.step);
  let timeline = await source.ask(run, "timeline", { step });
  if (isEmpty(timeline) && state.step == null && steps.length > 1) {
    step = steps.at(-2); // the last step's spans may not be written yet
    timeline = await source.ask(run, "timeline", { step });
  }
  const picker = livePicker(
    steps,
    step,
    (step) => go({ step }),
    (statuses) => recordedSteps(run, statuses[run]),
  );
  const hint = h("span.hint", "Drag to zoom. Point at a span for its details, and click a rollout to read it.");
  const controls = [h("div.controls", picker.node, hint), otherStepNote(state.step, step)];
  if (isEmpty(timeline)) {
    return { node: h("div", controls, empty(`The run's trace.json has nothing for step ${step}.`)) };
  }
  const node = h("div", controls, timelinePanel(timeline, run, step, rangeOf(state.times)));
  return { node, step, refresh: picker.refresh };
}
