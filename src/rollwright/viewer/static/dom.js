// Elements, controls and number formats. Text reaches the page only as text nodes.

const COLORS = ["#2f6fdd", "#e8762c", "#1f9d6b", "#c9459a", "#8a63d2", "#b8960c", "#1ba3b8", "#d64545", "#7a8494"];
const colorAt = (index) => COLORS[index % COLORS.length];

/** Controls and overrides of the text's direction are shown, so that they can neither hide nor reorder it. */
function visible(text) {
  return String(text)
    .replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (each) => `⟨U+${each.charCodeAt(0).toString(16)}⟩`);
}

/** Named, so that an object in a run's files can never be taken for properties such as innerHTML. */
const PROPERTY = /^(id|type|title|value|max|alt|src|placeholder|ariaLabel|disabled|selected|checked|style|on[a-z]+)$/;

/** h("div.card.wide", {title: "…"}, children…). The second argument holds properties, and may be left out. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object && Object.keys(children[0]).every((key) => PROPERTY.test(key))) {
    const { style, ...properties } = children.shift();
    Object.assign(element, properties);
    Object.assign(element.style, style);
  }
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child != null && child !== false) element.append(document.createTextNode(visible(child)));
  }
  return element;
}

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null));
const isNumber = (value) => typeof value === "number";
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => (values.length ? sum(values) / values.length : null);
const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const range = (first, last) => Array.from({ length: Math.max(0, last - first + 1) }, (_, index) => first + index);

function plain(value) {
  if (!isNumber(value)) return "–";
  const size = Math.abs(value);
  if (size && size < 1e-3) return value.toExponential(1).replace(".0e", "e");
  if (size >= 1e4) return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
  return size >= 100 ? String(Math.round(value)) : String(+value.toPrecision(3));
}
const percent = (value) => (isNumber(value) ? `${+(100 * value).toFixed(1)}%` : "–");
const bytes = (value) =>
  !isNumber(value) ? "–" : value < 1e9 ? `${plain(value / 1e6)} MB` : `${plain(value / 1e9)} GB`;
const seconds = (value) =>
  !isNumber(value) ? "–" : value && Math.abs(value) < 0.1 ? `${plain(value * 1e3)} ms` : `${plain(value)} s`;

const swatch = (color) => h("span.swatch", { style: { background: color } });
const empty = (text) => h("p.empty", text);
const panel = (title, ...children) => h("section.panel", h("h2", title), children);
const button = (text, onclick, more = {}) => h("button", { type: "button", onclick, ...more }, text);

/** `options` are pairs of a value and its text. */
function choice(id, label, options, value, onchange) {
  const items = options.map(([each, text]) => h("option", { value: each, selected: each === value }, text));
  return h("label", label, h("select", { id, onchange: (event) => onchange(event.target.value) }, items));
}

const nearest = (steps, wanted) =>
  wanted == null ? steps.at(-1) : steps.reduce((a, b) => (Math.abs(b - wanted) <= Math.abs(a - wanted) ? b : a));

/** Reads a zoom as the address has it, such as "2.5_8". */
function rangeOf(text) {
  const ends = (text ?? "").split("_").map(Number);
  return ends.length === 2 && ends.every(Number.isFinite) && ends[0] < ends[1] ? ends : null;
}
const rangeText = (ends, decimals) => ends.map((each) => +each.toFixed(decimals)).join("_");

function stepPicker(steps, step, pick) {
  const at = steps.indexOf(step);
  const number = h("input", { id: "step", type: "number", value: step });
  // Enter and the arrows pick. If leaving the box did, the page would be drawn anew under the click that left it.
  number.onchange = () => (number.matches(":focus") ? pick(number.value) : (number.value = step));
  const slider = h("input", { id: "slider", type: "range", ariaLabel: "Step", max: steps.length - 1, value: at });
  slider.oninput = () => (number.value = steps[slider.value]);
  slider.onchange = () => pick(steps[slider.value]);
  return h(
    "span.picker",
    h("label", "Step", number),
    button("‹", () => pick(steps[at - 1]), { id: "earlier", disabled: at < 1, title: "Earlier" }),
    slider,
    button("›", () => pick(steps[at + 1]), { id: "later", disabled: at === steps.length - 1, title: "Later" }),
    button(`Latest: ${steps.at(-1)}`, () => pick(steps.at(-1)), { id: "latest", disabled: at === steps.length - 1 }),
  );
}

/** Beside the pointer. Without text it hides. */
function showTip(event, text) {
  const tip = document.getElementById("tip");
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = visible(text);
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
}
