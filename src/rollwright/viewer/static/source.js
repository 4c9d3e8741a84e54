// Where answers come from: the server, or the data that an exported page holds.

const EXPORTED = JSON.parse(document.getElementById("answers").textContent);

function serverSource() {
  const token = new URLSearchParams(location.search).get("token");
  const address = (question, query) => `api/${question}?${new URLSearchParams({ ...query, ...(token && { token }) })}`;
  async function get(question, query) {
    const response = await fetch(address(question, query)).catch(() => {
      throw new Error("The viewer does not answer.");
    });
    if (!response.ok) throw new Error(await response.text());
    return response.json();
  }
  return {
    statuses: () => get("runs"),
    ask: (run, question, query) => get(question, { run, ...query }),
    image: (run, name) => address("image", { run, name }),
  };
}

function exportSource() {
  const stored = (run, ...words) => EXPORTED.runs[run][words.join(" ").trimEnd()];
  const texts = (value) =>
    value == null ? [] : typeof value === "object" ? Object.values(value).flatMap(texts) : [value];
  const holds = (row, search) =>
    texts([row.prompt_id, row.prompt, row.label, row.response, row.conversations, row.error]).some((text) =>
      String(text).toLowerCase().includes(search.toLowerCase()),
    );
  async function ask(run, question, { search, tokens, ...query } = {}) {
    const answer = stored(run, question, ...Object.values(query));
    if (question === "follow") return answer ?? { visits: [] };
    if (!search) return answer;
    return answer.map((group) => {
      const rows = stored(run, "group", query.kind, query.step, group.key);
      return { ...group, rollouts: group.rollouts.map((each, at) => ({ ...each, found: holds(rows[at], search) })) };
    });
  }
  return { statuses: async () => EXPORTED.statuses, ask, image: (run, name) => stored(run, "image", name) ?? "" };
}

const source = EXPORTED ? exportSource() : serverSource();

/** The steps that have a timeline and fates to show. */
const recordedSteps = async (run, status) =>
  EXPORTED ? (await source.ask(run, "steps")).timed : range(0, status.step);
