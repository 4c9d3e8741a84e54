// Search: its controls, the marks on what it found, and for an exported page the search itself, as in search.py.

const SCOPES = [
  ["", "all text"],
  ["model", "what the model wrote"],
];

/** Enter searches. If leaving the box did, the page would be drawn anew under the click that left it. */
function searchBox(value, submit) {
  return h("input", {
    id: "search",
    type: "search",
    placeholder: "Search this step ↵",
    value,
    onkeydown: (event) => void (event.key === "Enter" && !event.isComposing && submit()),
    onsearch: (event) => void (event.target.value === "" && submit()), // the box's own button has cleared it
  });
}

/** The elements under `node` whose text is searched. */
const searchedIn = (node, scope) => [...node.querySelectorAll(scope === "model" ? ".written .text" : ".text, .label")];

/** An export holds few groups, so it can draw each rollout and read what is shown. */
function rolloutMatches(run, row, search, scope) {
  const drawn = h("div", promptPanel(run, [row]), rolloutCard(run, row, {}));
  const wanted = visible(search).toLowerCase();
  return searchedIn(drawn, scope).some((block) => block.textContent.toLowerCase().includes(wanted));
}

/** A match can lie across text nodes, since each shaded token has its own. */
function markIn(block, pattern) {
  // The page's text has no null character, so here it can stand for a character of a match.
  const mask = block.textContent.replace(pattern, (match) => "\0".repeat(match.length));
  const [walker, nodes] = [document.createTreeWalker(block, NodeFilter.SHOW_TEXT), []];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  let offset = 0;
  for (const node of nodes) {
    const own = mask.slice(offset, offset + node.length);
    offset += node.length;
    const piece = ({ 0: text, index }) =>
      text[0] === "\0" ? h("mark", node.data.slice(index, index + text.length)) : text;
    if (own.includes("\0")) node.replaceWith(...[...own.matchAll(/\0+|[^\0]+/g)].map(piece));
  }
}

/** Marks the matches under `node`, unfolds them, and scrolls each response to its first. */
function markMatches(node, search, scope) {
  const pattern = new RegExp(visible(search).replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu");
  for (const block of searchedIn(node, scope)) markIn(block, pattern);
  for (const folded of node.querySelectorAll("details")) folded.open = Boolean(folded.querySelector("mark"));
  requestAnimationFrame(() => {
    for (const box of node.querySelectorAll(".response:has(mark)")) {
      box.scrollTop = box.querySelector("mark").offsetTop - box.clientHeight / 2;
    }
  });
}
