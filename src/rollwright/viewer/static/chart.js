// A chart over the steps, drawn by uPlot, with a legend that reads out the values under the pointer.

const CHART_HEIGHT = 170;
const SYNC = { key: "steps", filters: { pub: (type) => type === "mousemove" } };
const charts = new Set();
/** In pixels: how near a click counts as on a point, and the shortest move that is a drag. */
const [POINT_REACH, DRAG] = [8, 6];

const zoomedTo = () => rangeOf(inAddress().zoom);
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);

/** A moving mean of the points on both sides, so that it does not lag. */
function smoothed(values, reach) {
  const around = (at) => values.slice(Math.max(0, at - reach), at + reach + 1).filter(isNumber);
  return values.map((value, at) => (isNumber(value) ? mean(around(at)) : null));
}

function stackedUp(columns) {
  let below = columns[0].map(() => 0);
  return columns.map((column) => (below = column.map((value, at) => below[at] + (value ?? 0))));
}

function lineStyle({ color, dash, steps }, faint) {
  const points = { show: !faint && steps.length <= 30, size: 5, fill: color };
  return { stroke: faint ? `${color}40` : color, width: faint ? 1 : 1.75, dash, spanGaps: true, points };
}

function barStyle({ color, steps }) {
  const paths = uPlot.paths.bars({ size: [steps.length > 80 ? 1 : 0.8, 48] });
  return { stroke: color, fill: color, width: 0, paths, points: { show: false } };
}

/** The line's step that is nearest to a click, and how far the click is from the line. A click on a point wins. */
function nearestOnLine(plot, values, event) {
  const box = plot.over.getBoundingClientRect();
  const [offsetX, offsetY] = [event.clientX - box.left, event.clientY - box.top];
  const points = plot.data[0].flatMap((step, at) =>
    isNumber(values[at]) ? [{ step, x: plot.valToPos(step, "x"), y: plot.valToPos(values[at], "y") }] : [],
  );
  if (!points.length) return { distance: Infinity };
  const left = points.findLast(({ x }) => x <= offsetX) ?? points[0];
  const right = points.find(({ x }) => x > offsetX) ?? left;
  const share = left === right ? 0 : (offsetX - left.x) / (right.x - left.x);
  const point = share < 0.5 ? left : right;
  const toPoint = Math.hypot(point.x - offsetX, point.y - offsetY);
  const toLine = left === right ? toPoint : Math.abs(left.y + share * (right.y - left.y) - offsetY);
  return { step: point.step, distance: toPoint < POINT_REACH ? toPoint - POINT_REACH : Math.min(toPoint, toLine) };
}

/** Each line has a label, a color, steps and values, and may have a dash. `onPick` takes a step and its line. */
function chart(title, lines, { format = plain, smooth = false, bars = false, fromZero = bars, onPick } = {}) {
  const [steps, ...columns] = uPlot.join(lines.map((line) => [line.steps, line.values]));
  const reaches = lines.map((line) => (smooth ? Math.floor(line.steps.length / 40) : 0));
  const curves = columns.map((column, at) => (reaches[at] ? smoothed(column, reaches[at]) : column));
  const drawn = bars
    ? stackedUp(columns)
        .map((values, at) => [barStyle(lines[at]), values])
        .reverse()
    : lines.flatMap((line, at) => {
        const main = [lineStyle(line), curves[at]];
        return reaches[at] ? [[lineStyle(line, true), columns[at]], main] : [main];
      });

  function pick(plot, event) {
    if (plot.select.width >= DRAG) return;
    const near = lines.map((line, at) => ({ line, ...nearestOnLine(plot, curves[at], event) }));
    const { step, line } = near.reduce((a, b) => (b.distance < a.distance ? b : a));
    if (step != null) onPick?.(step, line);
  }

  const [where, readings, earlier] = [h("span.where"), lines.map(() => h("b")), lines.map(() => h("span"))];
  /** With no point under the pointer, each line gives its last value, and its step if that is an earlier one. */
  function readOut(pointed) {
    const heading = pointed ?? steps.length - 1;
    where.textContent = `step ${steps[heading]}`;
    columns.forEach((column, line) => {
      const at = pointed ?? column.findLastIndex(isNumber);
      readings[line].textContent = format(column[at]);
      earlier[line].textContent = at >= 0 && at !== heading ? ` at step ${steps[at]}` : "";
    });
  }
  const legend = lines.map((line, at) => {
    const mark = h("span.mark", { style: { borderColor: line.color, borderTopStyle: line.dash ? "dashed" : "solid" } });
    return h("span", bars ? swatch(line.color) : mark, line.label, readings[at], earlier[at]);
  });

  const axis = { stroke: themed("--faint"), font: "11px system-ui", ticks: { show: false }, gap: 7 };
  const grid = { stroke: themed("--line"), width: 1 };
  const margin = bars || steps.length === 1 ? 0.6 * (steps[1] - steps[0] || 1) : 0;
  const shown = zoomedTo() ?? [steps[0] - margin, steps.at(-1) + margin];
  const wholeSteps = range(0, 8).flatMap((power) => [1, 2, 5].map((each) => each * 10 ** power));
  const options = {
    height: CHART_HEIGHT,
    padding: [8, 14, 0, 0],
    legend: { show: false },
    // Left to itself, uPlot swallows a click at the edge, or one that moves by a pixel.
    cursor: { y: false, sync: SYNC, drag: { setScale: false, dist: DRAG, click() {} }, points: { show: false } },
    scales: {
      x: { time: false, range: () => shown },
      y: { range: (_, low, high) => verticalRange(low, high, fromZero) },
    },
    axes: [
      { ...axis, size: 26, grid: { show: false }, incrs: wholeSteps },
      { ...axis, size: 58, grid, space: 28, values: (_, ticks) => ticks.map(format) },
    ],
    series: [{}, ...drawn.map(([style]) => style)],
    hooks: { setCursor: [(plot) => readOut(plot.cursor.idx)], setSelect: [zoomToSelection] },
  };

  const holder = h("div.plot", { style: { height: `${CHART_HEIGHT}px` } });
  const entry = { holder };
  entry.watcher = new ResizeObserver(
    ([
      {
        contentRect: { width },
      },
    ]) => {
      if (!width) return;
      if (entry.plot) return entry.plot.setSize({ width, height: CHART_HEIGHT });
      entry.plot = new uPlot({ ...options, width }, [steps, ...drawn.map(([, values]) => values)], holder);
      holder.onclick = (event) => pick(entry.plot, event); // half of the last point lies outside the plot
    },
  );
  entry.watcher.observe(holder);
  charts.add(entry);
  readOut(null);
  return h("section.panel.chart", h("h2", title, where), holder, h("div.legend", legend));
}

function verticalRange(low, high, fromZero) {
  if (low == null) return [0, 1];
  const bottom = fromZero ? Math.min(0, low) : low;
  const margin = 0.06 * (high - bottom) || 0.1 * Math.abs(high) || 1;
  return [bottom >= 0 ? Math.max(0, bottom - margin) : bottom - margin, high + margin];
}

function zoomToSelection(plot) {
  const { left, width } = plot.select;
  if (width < DRAG) return;
  go({ zoom: rangeText([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")], 2) });
}

const zoomControl = () =>
  zoomedTo()
    ? button("Show all steps", () => go({ zoom: null }), { id: "unzoom" })
    : h("span.hint", "Drag across a chart to zoom. Click a line to open its rollouts at that step.");

/** uPlot listens on the window, so a chart that has left the page would otherwise live on. */
function dropOldCharts() {
  for (const entry of charts) {
    if (entry.holder.isConnected) continue;
    entry.watcher.disconnect();
    entry.plot?.destroy();
    charts.delete(entry);
  }
}
