// One rollout as a card, with its turns, its reward and its shaded tokens; and the prompt that it answers.

const SHADES = [
  ["", "nothing"],
  ["logprob", "logprob"],
  ["version", "weight version"],
];
const surpriseColor = (logprob) => `rgb(232 118 44 / ${0.75 * (1 - Math.exp(logprob / 2))})`;
const versionColor = (version) => `${colorAt(version % 5)}40`;

function shadeLegend(shade, rows) {
  const sample = (text, background) => h("span.token", { style: { background } }, ` ${text} `);
  if (!shade) return null;
  const versions = [...new Set(rows.flatMap((row) => row.versions))].sort((a, b) => a - b);
  return [
    shade === "logprob"
      ? [
          "A token's probability:",
          [1, 0.5, 0.1, 0.01].map((each) => sample(percent(each), surpriseColor(Math.log(each)))),
        ]
      : ["Sampled by the weights of:", versions.map((each) => sample(`version ${each}`, versionColor(each)))],
    rows.some((row) => !row.has_tokenizer) && "The run folder has no tokenizer.json, so tokens are shown as ids.",
  ];
}

/** Tokens that make one character together are drawn as one, with the sum of their logprobs. */
function tokensOf(row, start, end, shade) {
  const block = h("div.text");
  for (let at = start, first = start; at < end; at++) {
    if (row.pieces[at] === "" && at < end - 1) continue;
    const logprobs = row.logprobs.slice(first, at + 1);
    const [logprob, version] = [logprobs.every(isNumber) ? sum(logprobs) : NaN, row.versions[at]];
    const background = shade === "logprob" ? surpriseColor(logprob) : versionColor(version);
    const odds = Number.isNaN(logprob)
      ? "no logprob"
      : `logprob ${plain(logprob)}, probability ${percent(Math.exp(logprob))}`;
    const title = `${odds}, version ${version}${at > first ? `, ${at - first + 1} tokens` : ""}`;
    block.append(h("span.token", { title, style: { background } }, row.pieces[at]));
    first = at + 1;
  }
  return block;
}

function contentOf(content) {
  const part = (each) => (each?.type?.startsWith?.("image") ? "⟨image⟩" : asText(each?.text ?? each));
  return Array.isArray(content) ? content.map(part).join("\n") : content == null ? "" : asText(content);
}

/** `isWritten` says that the model wrote it in this rollout. `tokens`, if given, stand for all of it. */
function messageOf(message, isWritten, tokens) {
  const [content, role] = [contentOf(message?.role ? message.content : message), asText(message?.role ?? "prompt")];
  const call = (each) =>
    h("div.text.call", h("b", asText(each?.function?.name)), " ", asText(each?.function?.arguments));
  const body = tokens ?? [
    message?.reasoning_content && h("div.text.reasoning", asText(message.reasoning_content)),
    content && h("div.text", content),
    Array.isArray(message?.tool_calls) && message.tool_calls.map(call),
  ];
  const kind = ["assistant", "tool"].includes(role) ? role : "given";
  return h(
    `div.message.${kind}.${isWritten ? "written" : ""}`,
    h("div.role", role === "tool" && message.name ? `tool: ${asText(message.name)}` : role),
    body,
  );
}

const foldedBefore = (messages, first) => [
  first > 0 && h("details", h("summary", counted(first, "earlier message")), messages.slice(0, first)),
  messages.slice(first),
];

/** A reply with no trained tokens is context, or is trained in another segment. */
function turnsOf(row, shade) {
  let offset = 0;
  return row.conversations.map((messages, segment) => {
    const lengths = row.replies?.[segment] ?? [];
    const shaded = (length) => (shade && length ? tokensOf(row, offset, (offset += length), shade) : null);
    const isWritten = (message, at) => (row.replies?.length ? lengths[at] > 0 : message?.role === "assistant");
    const drawn = messages.map((message, at) => messageOf(message, isWritten(message, at), shaded(lengths[at])));
    return [
      row.conversations.length > 1 && h("h4", `Segment ${segment + 1} of ${row.conversations.length}`),
      foldedBefore(drawn, Math.max(0, lengths.findIndex(Boolean))),
    ];
  });
}

function responseOf(row, shade) {
  if (row.conversations?.length && (row.replies || !shade)) return turnsOf(row, shade);
  if (shade) return h("div.written", tokensOf(row, 0, row.pieces.length, shade));
  return row.response ? h("div.written", h("div.text", row.response)) : h("div.hint", "An empty response.");
}

function imagesOf(run, names) {
  const enlarge = (event) => event.target.classList.toggle("large");
  const image = (name) =>
    h("img", { src: source.image(run, name), alt: "An image that the model saw", onclick: enlarge });
  return names.length > 0 && h("div.images", [...new Set(names)].map(image));
}

/** `baseline` is the group's mean score. `shown` names the images that stand with the prompt. */
function rolloutCard(run, row, { shade, baseline, shown = row.images ?? [], heading }) {
  const { score, ...parts } = row.reward ?? {};
  const lead = isNumber(score) && isNumber(baseline) && Math.abs(score - baseline) > 1e-9 ? score - baseline : 0;
  const title = lead ? `${plain(Math.abs(lead))} ${lead > 0 ? "above" : "below"} the group's mean` : "";
  const fact = ([name, value]) => h("span.fact", `${name} `, h("b", isNumber(value) ? plain(value) : asText(value)));
  if (parts.accuracy === null) delete parts.accuracy; // a sum that has none
  const counts = Object.entries(row.counts ?? {}).filter(([name, count]) => count && name !== "turns");
  return h(
    "article.card",
    h(
      "h3",
      !row.is_demonstration &&
        h(
          `span.score.${lead > 0 ? "above" : lead < 0 ? "below" : ""}`,
          { title },
          isNumber(score) ? plain(score) : "no reward",
        ),
      heading ?? (row.is_demonstration ? "Demonstration" : `Rollout ${row.rollout_id}`),
      h("span.hint", counted(row.length, "token")),
      row.finish_reason !== "stop" && h("span.flag", row.finish_reason === "length" ? "truncated" : row.finish_reason),
    ),
    h(
      "div.facts",
      [...Object.entries(parts), ...counts.map(([name, count]) => [name.replaceAll("_", " "), count])].map(fact),
    ),
    row.error && h("div.text.error", asText(row.error)),
    imagesOf(
      run,
      (row.images ?? []).filter((name) => !shown.includes(name)),
    ),
    h("div.response", responseOf(row, shade)),
  );
}

/** An agent's tools may add images of their own, so the prompt's are those that all its rollouts have. */
const sharedImages = (rows) => (rows[0].images ?? []).filter((name) => rows.every((row) => row.images?.includes(name)));

function promptPanel(run, rows, action) {
  const { prompt, prompt_id, label, source: origin, dataset, fate, reason } = rows[0];
  const messages = Array.isArray(prompt) && prompt.map((each) => messageOf(each));
  return h(
    "section.panel.prompt",
    h("h2", `Prompt ${prompt_id}`, h("span.hint", [...new Set([dataset, origin])].filter(Boolean).join(", ")), action),
    h(
      "div.beside",
      imagesOf(run, sharedImages(rows)),
      h("div.response", messages ? foldedBefore(messages, messages.length - 1) : h("div.text", asText(prompt))),
    ),
    fate && h("div.facts", h("span.flag", fate), reason && h("span.fact", asText(reason).split("\n").at(-1))),
    label != null && h("div.facts", h("span.fact", "label ", h("b.label", asText(label)))),
  );
}
