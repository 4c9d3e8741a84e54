// Where answers come from: the server, or the data that an exported page holds.

const EXPORTED = JSON.parse(document.getElementById("answers").textContent);

function serverSource() {
  const token = new URLSearchParams(location.search).get("token");
  const address = (route, query) => `api/${route}?${new URLSearchParams({ ...query, ...(token && { token }) })}`;
  async function get(route, query) {
    const response = await fetch(address(route, query)).catch(() => {
      throw new Error("The viewer does not answer.");
    });
    if (!response.ok) throw new Error(await response.text());
    return response.json();
  }
  return {
    statuses: () => get("runs"),
    ask: (run, route, query) => get(route, { run, ...query }),
    image: (run, name) => address("image", { run, name }),
  };
}

function exportSource() {
  const stored = (run, ...words) => EXPORTED.runs[run][words.join(" ").trimEnd()];
  async function ask(run, route, { search, scope, tokens, ...query } = {}) {
    if (route === "place") return stored(run, "place", query.group) ?? {};
    const answer = stored(run, route, ...Object.values(query));
    if (route === "follow") return answer ?? { visits: [] };
    if (!search) return answer;
    return answer.map((group) => {
      const rows = stored(run, "group", query.kind, query.step, group.key);
      const found = rows.map((row) => rolloutMatches(run, row, search, scope));
      return { ...group, rollouts: group.rollouts.map((each, at) => ({ ...each, found: found[at] })) };
    });
  }
  return { statuses: async () => EXPORTED.statuses, ask, image: (run, name) => stored(run, "image", name) ?? "" };
}

const source = EXPORTED ? exportSource() : serverSource();

/** Says that what was asked for is not there, and what is shown in its place. */
const absence = (what, instead) =>
  h("p.note.missing", `${EXPORTED ? "This export does not hold" : "The run has not stored"} ${what}. ${instead}`);

const otherStepNote = (wanted, step) =>
  wanted != null && +wanted !== step && absence(`step ${wanted} for this view`, `This is step ${step}, the nearest.`);

/** The steps that have a timeline and fates to show. */
const recordedSteps = async (run, status) =>
  EXPORTED ? (await source.ask(run, "steps")).timed : range(0, status.step);
