"""Put what a check has found into words. Each function yields lines to show, or advice."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from rollwright.algorithms.advantages import all_equal
from rollwright.algorithms.config import AlgorithmConfig
from rollwright.checking.trial import Trial
from rollwright.checking.update import UpdateTrial
from rollwright.config import Config
from rollwright.contracts import check_advantage, check_loss
from rollwright.core.errors import InputError, last_exception_in
from rollwright.core.section import given
from rollwright.core.types import Group, Rollout
from rollwright.inputs.preview import excerpt
from rollwright.memory.advice import describe, explain_misfit, size_text
from rollwright.memory.plan import MemoryPlan, Need
from rollwright.runs.advice import MAX_FILTERED, NEARLY_ALL, WARM_START, constant_parts
from rollwright.runs.metrics import rollout_metrics

_REMEDIES = {
    "all cut off": "Raise rollout.max_new_tokens, or ask for brevity in data.system_prompt.",
    "all the same text": "Raise rollout.temperature.",
    "no answer found": "Say in data.system_prompt or data.template what form the answer must take.",
    "all wrong": "Compare the responses with their labels. If they are wrong, try easier prompts or more samples.",
    "all right": "Read the responses. If they are right, use harder prompts.",
    "all scored the same": "Read the responses, and check that the reward tells better ones from worse.",
    "too few scored": "Mend the reward.",
}


def need_lines(plan: MemoryPlan, disk: Need) -> Iterator[str]:
    for need in (*plan.on_device(), *plan.on_host(), disk):
        room = "" if need.free is None else f", of {size_text(need.free)}"
        yield f"  {need.what}: about {size_text(need.total)}{room}"
        yield "    " + ", ".join(f"{name} {size_text(size)}" for name, size in need.items.items() if size)
    if plan.fits:
        yield f"  the plan, in {plan.estimate.target.dtype}: {describe(plan)}"


def need_advice(plan: MemoryPlan, disk: Need) -> Iterator[str]:
    if not plan.fits:
        yield explain_misfit(plan)
    on_host = "Lower rollout.prompts_per_step, rollout.samples_per_prompt or eval.samples."
    on_disk = "Lower checkpoint.keep, raise log.rollouts_every, or choose another out."
    for need in (*plan.on_host(), disk):
        if not need.fits:
            sizes = f"about {size_text(need.total)} of {need.what}, and {size_text(need.free or 0)} is free"
            yield f"The run needs {sizes}. {on_disk if need is disk else on_host}"


def broken_contracts(config: AlgorithmConfig) -> Iterator[str]:
    """Try a user's advantage and loss, which sampling does not reach."""
    for key, check in (("advantage", check_advantage), ("loss", check_loss)):
        choice = getattr(config, key)
        if callable(choice) or ":" in choice:
            try:
                check(**given(config) | {key: choice})
            except InputError as error:
                yield str(error)


def sample_lines(trial: Trial) -> Iterator[str]:
    """Show the best and the worst response of a few groups."""
    for group in (trial.groups or trial.unfinished)[:3]:
        scores = " ".join(f"{score:.3g}" for score in group.scores) or "none"
        yield f"  {group.prompt.id}, label {_short(repr(group.prompt.label))}, scores: {scores}"
        ranked = sorted(group.rollouts, key=lambda each: -each.reward.score if each.reward else float("inf"))
        del ranked[1:-1]
        for rollout in ranked:
            yield f"    {_verdict(rollout)}"
            yield excerpt(rollout.response, 400)


def count_lines(trial: Trial, config: Config) -> Iterator[str]:
    rollouts = _rollouts(trial.groups)
    if rollouts:
        metrics, causes = rollout_metrics(trial.groups), _no_signal_causes(trial.groups, config.algorithm)
        if "reward/mean" in metrics:
            accuracy = f", accuracy {metrics['accuracy']:.0%}" if "accuracy" in metrics else ""
            yield f"  reward {metrics['reward/mean']:.3f}{accuracy}"
        why = ": " + ", ".join(f"{count} {cause}" for cause, count in causes.most_common()) if causes else ""
        yield f"  {causes.total()} of {len(trial.groups)} groups have no signal{why}"
        yield (
            f"  {_count_cut_off(rollouts)} of {len(rollouts)} responses were cut off; the mean length is "
            f"{metrics['response/mean_length']:.0f} tokens, and the limit {config.rollout.max_new_tokens}"
        )
        yield f"  {metrics['reward/failures']} of {len(rollouts)} rewards failed"
    if error := next((each.error for each in _rollouts(trial.groups + trial.unfinished) if each.error), None):
        last_line = error.strip().rpartition("\n")[2]
        yield f"  the first failure: {last_line:.200}"
    if rest := _rollouts(trial.unfinished):
        yield (
            f"  {len(rest)} more responses are not counted: time ran out at up to {max(each.length for each in rest)} "
            "tokens. They may yet be cut off, or give their groups a signal."
        )


def update_lines(update: UpdateTrial, config: Config) -> Iterator[str]:
    yield (
        f"  {update.rollouts:,} of its {update.full_rollouts:,} rollouts, each of {update.response_tokens:,} tokens "
        f"after a prompt of {update.prompt_tokens:,}, took {update.seconds:.1f} s"
    )
    per_step = update.seconds * config.rollout.prompts_per_step * config.rollout.samples_per_prompt / update.rollouts
    yield f"  at that rate, learning from a whole step of such rollouts takes {per_step:,.0f} s"
    yield f"  the learner's peak memory was {size_text(update.peak_bytes)}"
    if (gap := update.mismatch) is not None:
        yield f"  on the new weights, engine and learner differ by at most {gap.max_abs:.1e} (k3 KL {gap.k3_kl:.1e})"


def trial_advice(
    trial: Trial, config: Config, reward_parts: Collection[str], thinking_advice: str = ""
) -> Iterator[str]:
    rollouts, causes = _rollouts(trial.groups), _no_signal_causes(trial.groups, config.algorithm)
    if trial.failure is not None:
        yield f"The run would stop. {trial.failure}"
    if trial.update is not None and not trial.update.is_finite:
        yield "The update's gradient held NaN or infinity, so it was dropped."
    if not (trial.groups or config.is_supervised):
        yield "No group was finished in time. Raise --seconds, or lower rollout.max_new_tokens."
    if causes.total() * 2 > len(trial.groups):
        cause = causes.most_common(1)[0][0]
        can_filter = cause == "all right" and causes.total() < MAX_FILTERED * len(trial.groups)
        other = ' Or set rollout.filter = "dapo".' if can_filter and not config.rollout.filter else ""
        yield f"Most groups have no signal, and so teach nothing ({cause}). {_REMEDIES[cause]}{other}"
        never_right = sum(group.has_accuracy and not any(group.accuracies) for group in trial.groups)
        if never_right > NEARLY_ALL * len(trial.groups):
            yield WARM_START
    if _count_cut_off(rollouts) * 2 > len(rollouts):
        limit = config.rollout.max_new_tokens
        yield f"Most responses are cut off at rollout.max_new_tokens = {limit}. {thinking_advice}".rstrip()
    yield from constant_parts([each.reward for each in rollouts if each.reward], reward_parts).values()
    errors = [each.error for each in _rollouts(trial.groups + trial.unfinished) if each.error]
    on_malformed = [each.error for each in trial.malformed if each.error]
    remedy = _on_error_advice(errors + on_malformed)
    if errors:
        yield f"The reward failed on {len(errors)} responses. Mend it, or set reward.convention:\n{errors[0]}{remedy}"
    elif remedy:
        yield f"The reward raises on an empty or malformed response:\n{on_malformed[0]}{remedy}"
    for each in trial.malformed:
        if each.reward and each.reward.has_accuracy and each.reward.accuracy == 1:
            yield f"The reward takes the response {each.response!r} for a right answer, and a model may find that out."
            break


def _on_error_advice(tracebacks: Sequence[str]) -> str:
    """Suggest a score for the last exception of each traceback."""
    names = dict.fromkeys(filter(None, map(last_exception_in, tracebacks)))
    table = ", ".join(f"{name} = 0" for name in names if name != "ConnectionError")
    if not table:
        return ""
    return (
        "\nA response whose reward fails is left out, so the model never learns to avoid it. If the fault is the "
        f"response's, give it a score, under [reward]: on_error = {{ {table} }}"
    )


def _no_signal_causes(groups: Sequence[Group], algorithm: AlgorithmConfig) -> Counter[str]:
    """Count why groups have no signal. With a baseline from outside the group, or a teacher, equal rewards teach."""
    causes = Counter[str]()
    compares = not (algorithm.credits_tokens or algorithm.teacher)
    for group in groups:
        values = [float(each >= 1) for each in group.accuracies] if algorithm.advantage == "pass_at_k" else group.scores
        if len(group.scores) < algorithm.min_scored:
            causes["too few scored"] += 1
        elif compares and all_equal(values):
            causes[_no_signal_cause(group)] += 1
    return causes


def _no_signal_cause(group: Group) -> str:
    if group.has_accuracy and min(group.accuracies) == 1:
        return "all right"
    if len({each.response for each in group.rollouts}) == 1:
        return "all the same text"
    if _count_cut_off(group.rollouts) == len(group.rollouts):
        return "all cut off"
    if not group.has_accuracy:
        return "all scored the same"
    return "no answer found" if all(_extracted(each) == [None] for each in group.rollouts) else "all wrong"


def _verdict(rollout: Rollout) -> str:
    ending = {"stop": "", "length": ", cut off", "abort": ", unfinished"}[rollout.finish_reason]
    score = f"score {rollout.reward.score:.3g}" if rollout.reward else "no score"
    found = "".join(f", extracted {_short(repr(each))}" for each in _extracted(rollout))
    return f"{score}{found}, {rollout.length} tokens{ending}"


def _extracted(rollout: Rollout) -> list[object]:
    """Return the answer that the grader found, in a list that is empty if the grader does not say."""
    parts = rollout.reward.parts if rollout.reward else {}
    return [value for name, value in parts.items() if name.rpartition("/")[2] in ("extracted", "pred")][:1]


def _rollouts(groups: Sequence[Group]) -> list[Rollout]:
    return [rollout for group in groups for rollout in group.rollouts]


def _count_cut_off(rollouts: Sequence[Rollout]) -> int:
    return sum(each.finish_reason == "length" for each in rollouts)


def _short(text: str) -> str:
    return text if len(text) <= 70 else f"{text[:20]}...{text[-45:]}"
