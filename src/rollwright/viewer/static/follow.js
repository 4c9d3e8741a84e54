// One prompt over training: its reward each time that it was drawn, and what the model then wrote.

async function followView(state, statuses, run) {
  const { visits, steps_left_out } = await source.ask(run, "follow", {
    prompt: state.prompt ?? "",
    dataset: state.dataset ?? "",
  });
  if (!visits.length)
    return { node: empty("No stored step has this prompt. Choose a group, then “Follow over training”.") };

  const open = ({ kind, step, key }) => openGroups({ kind, step, group: key });
  const steps = [...new Set(visits.map((each) => each.step))].sort((a, b) => a - b);
  const at = (step) => visits.filter((each) => each.step === step);
  const line = (label, color, of) => ({ label, color, steps, values: steps.map((step) => mean(at(step).flatMap(of))) });
  const lengthsOf = (visit) => visit.rollouts.map((each) => each.length);
  const options = { fromZero: true, onPick: (step) => open(at(step)[0]) };
  const dots = scoreDots(visits);
  const card = (visit) => {
    const heading = button(`Step ${visit.step}${visit.kind === "dropped" ? ", dropped" : ""}`, () => open(visit));
    return rolloutCard(run, visit.median, { heading: [heading, dots(visit)] });
  };
  const advice = visits.length === 1 && !state.dataset ? " A held-out prompt comes back in every evaluation." : "";
  const left = steps_left_out ? ` ${counted(steps_left_out, "step")} between these are left out.` : "";
  const node = h(
    "div.group",
    promptPanel(
      run,
      visits.map((each) => each.median),
    ),
    visits.length > 1 &&
      !visits[0].is_demonstration &&
      h(
        "div.grid.wide",
        chart("Reward on this prompt", [line("mean", colorAt(0), scoresOf)], options),
        chart("Length in tokens", [line("mean", colorAt(1), lengthsOf)], options),
      ),
    zoomedTo() && h("div", zoomControl()),
    h("p.hint", `${counted(visits.length, "stored group")}, each shown by its median rollout.${left}${advice}`),
    h("div.cards", visits.map(card)),
  );
  return { node };
}
