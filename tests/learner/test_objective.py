"""The whole objective's gradient, against TRL's and against formulas worked out on the plain forward."""

import copy

import datasets
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from rollwright import RunError
from rollwright.learner.optimizer import Optimizer
from rollwright.models.fast_path import wrap_model
from tests import tiny
from tests.learner.test_update import ADVANTAGES, batch_for, gradients  # noqa: F401


def assert_same_gradient(found, plain):
    expected = {name: weight.grad for name, weight in plain.named_parameters()}
    assert max(each.abs().max() for each in expected.values()) > 1e-3
    torch.testing.assert_close({name: found[name] for name in expected}, expected, atol=2e-5, rtol=1e-4)


def examples_of(batch):
    return [example for group in tiny.examples_of(batch) for example in group]


def shrink(model, factor):
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(factor)
    return model


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"clip_high": 0.28}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        ({"normalize": "rollout"}, {"loss_type": "grpo"}),
        ({"normalize": "constant"}, {"loss_type": "dr_grpo"}),
        (
            {"loss": "gspo", "normalize": "rollout", "clip_low": 0.1, "clip_high": 0.1},
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.1},
        ),
        ({"loss": "cispo", "clip_low": 1, "clip_high": 0.25}, {"loss_type": "cispo", "epsilon_high": 1.25}),
    ],
)
async def test_the_gradient_is_trls_on_the_same_batch(ours, theirs, device, monkeypatch, tmp_path):
    import trl

    model, seen = tiny.make_model(), []
    batch = batch_for(model, [ADVANTAGES[0], ADVANTAGES[0], ADVANTAGES[2], ADVANTAGES[0]])

    def step(self, rate):  # the second of two updates is compared, so that ratios are not 1
        seen.append({name: master.grad.clone() for name, master in self.masters.items()})
        self.discard_gradient()
        shrink(model, 0.9)
        return 1.0

    monkeypatch.setattr(Optimizer, "step", step)
    plain = shrink(copy.deepcopy(model), 0.9)
    settings = {"algorithm": ours | {"dual_clip": 1e9}, "optim": {"updates_per_step": 2}, "micro_batch_tokens": 30}
    update = await tiny.make_learner(wrap_model(model), device, **settings).update(batch)
    assert update.metrics["loss/clipped"] > 0.01

    args = trl.GRPOConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        report_to=[],
        max_completion_length=50,
        activation_checkpointing=False,
        **theirs,
    )
    trainer = trl.GRPOTrainer(
        plain,
        lambda completions, **_: [0.0] * len(completions),
        args,
        datasets.Dataset.from_list([{"prompt": "a"}]),
        processing_class=tiny.make_tokenizer(),
    )
    trainer.current_gradient_accumulation_steps = 1
    examples = examples_of(batch)[8:]

    def padded(pick, side="right"):
        return pad_sequence([torch.tensor(pick(each.segment)) for each in examples], True, padding_side=side)

    inputs = {
        "prompt_ids": padded(lambda each: each.ids[~each.mask], "left").long(),
        "prompt_mask": padded(lambda each: ~each.mask[~each.mask], "left").long(),
        "completion_ids": padded(lambda each: each.ids[each.mask]).long(),
        "completion_mask": padded(lambda each: each.mask[each.mask]).long(),
        "old_per_token_logps": padded(lambda each: each.logprobs[each.mask]),
        "advantages": torch.tensor([each.advantage for each in examples]),
        "num_items_in_batch": torch.tensor(sum(each.segment.trained_tokens for each in examples)),
    }
    trainer.compute_loss(plain, inputs).backward()
    assert_same_gradient(seen[1], plain)


def learners_for_both_splits(model, device, algorithm):
    """One takes a rollout at a time, and the other all at once. Neither changes the weights."""
    policy, optim = wrap_model(model), {"lr": 0, "value_lr": 0}
    return [
        tiny.make_learner(policy, device, algorithm=algorithm, optim=optim, micro_batch_tokens=budget)
        for budget in (1, 10_000)
    ]


@pytest.mark.parametrize("normalize", ["token", "rollout", "constant", "sign"])
async def test_each_normalisation_with_kl_and_entropy_gives_one_gradient_for_any_split(normalize, device, gradients):  # noqa: F811
    model = tiny.make_model()
    reference = copy.deepcopy(model)
    algorithm = {"loss": "oreal", "normalize": normalize, "kl_coef": 0.3, "kl_estimator": "k2", "entropy_coef": 0.2}
    learners = learners_for_both_splits(model, device, algorithm)
    plain = copy.deepcopy(shrink(model, 0.9))
    batch = batch_for(plain)
    for learner in learners:
        await learner.update(batch)

    policy, others = [], []
    for example in (examples := examples_of(batch)):
        segment, logprobs = example.segment, tiny.plain_logprobs(plain, example.segment)
        logits = tiny.plain_logits(plain, segment.ids[:-1])[segment.mask[1:].tolist()]
        gap = logprobs - tiny.plain_logprobs(reference, segment).detach()
        policy.append(-(example.advantage + (example.advantage > 0)) * logprobs)
        others.append(0.3 * gap**2 / 2 - 0.2 * torch.distributions.Categorical(logits=logits).entropy())
    both = [first + second for first, second in zip(policy, others, strict=True)]
    by_sign = [[each for each, of in zip(policy, examples, strict=True) if of.advantage * sign > 0] for sign in (1, -1)]
    {
        "token": torch.cat(both).mean(),
        "rollout": torch.stack([each.mean() for each in both]).mean(),
        "constant": torch.cat(both).sum() / (12 * 50),
        "sign": sum(torch.cat(each).mean() for each in by_sign) + torch.cat(others).mean(),
    }[normalize].backward()
    assert_same_gradient(gradients[1], plain)
    assert_same_gradient(gradients[0], plain)


@pytest.mark.parametrize(("advantage", "family"), [("reinforce_pp", "llama"), ("gae", "llama"), ("gae", "lfm2")])
async def test_token_level_advantages_follow_their_papers(advantage, family, device, gradients):  # noqa: F811
    model = tiny.make_model(family)
    reference = copy.deepcopy(model)
    algorithm = {"advantage": advantage, "kl_coef": 0.1, "kl_estimator": "k1", "gamma": 0.9, "gae_lambda": 0.8}
    learners = learners_for_both_splits(model, device, algorithm)
    for learner in learners:
        if (head := learner.objective.value_head) is not None:
            torch.nn.init.normal_(head.weight, std=0.1, generator=torch.Generator().manual_seed(0))
    plain, head = copy.deepcopy((shrink(model, 0.9), head))
    batch = batch_for(plain)
    for learner in learners:
        await learner.update(batch)

    logprobs, values, advantages = [], [], []
    for example in examples_of(batch):
        segment, size = example.segment, example.segment.trained_tokens
        logprobs.append(tiny.plain_logprobs(plain, segment))
        hidden = plain.model(torch.tensor(segment.ids[None, :-1]).long()).last_hidden_state[0, -size:]
        values.append(torch.zeros(size) if head is None else head(hidden)[:, 0])
        rewards = -0.1 * (logprobs[-1] - tiny.plain_logprobs(reference, segment)).detach()
        rewards[-1] += example.advantage
        deltas = (rewards + 0.9 * torch.cat([values[-1][1:], torch.zeros(1)]) - values[-1]).detach()
        decay = 0.9 * (1 if head is None else 0.8)
        advantages += [sum(decay ** (s - t) * deltas[s] for s in range(t, size)) for t in range(size)]
    logprobs, values, advantages = torch.cat(logprobs), torch.cat(values), torch.stack(advantages)
    loss = -((advantages - advantages.mean()) / advantages.std(correction=0) * logprobs).mean()
    (loss + 0.5 * (values - (values.detach() + advantages)).square().mean() / 2).backward()
    for found in (gradients[0], gradients[1]):
        assert_same_gradient(found, plain)
        assert head is None or torch.allclose(found["value_head.weight"], head.weight.grad, atol=1e-5)


async def test_distillation_follows_the_reverse_kl_of_each_token(device, gradients):  # noqa: F811
    model, teacher = tiny.make_model(), tiny.make_model("qwen3")
    plain, batch = copy.deepcopy(model), batch_for(model)
    learner = tiny.make_learner(
        wrap_model(model), device, teacher=wrap_model(teacher), algorithm={"teacher": "t", "teacher_coef": 0.5}
    )
    update = await learner.update(batch)
    own, taught = (
        torch.cat([tiny.plain_logprobs(of, each.segment) for each in examples_of(batch)]) for of in (plain, teacher)
    )
    given = torch.tensor([each.advantage for each in examples_of(batch) for _ in range(each.segment.trained_tokens)])
    (-(given + 0.5 * (taught - own).detach()) * own).mean().backward()
    assert_same_gradient(gradients[0], plain)
    assert update.metrics["loss/teacher_kl"] == pytest.approx((own - taught).mean().item(), abs=1e-4)


async def test_a_users_own_loss_sees_every_token_and_its_result_is_checked(device, gradients):  # noqa: F811
    model = tiny.make_model()
    plain, batch = copy.deepcopy(model), batch_for(model)

    def learn(loss):
        return tiny.make_learner(wrap_model(model), device, algorithm={"loss": loss}, optim={"lr": 0}).update(batch)

    await learn(lambda logprobs: -logprobs)
    (-torch.cat([tiny.plain_logprobs(plain, each.segment) for each in examples_of(batch)]).mean()).backward()
    assert_same_gradient(gradients[0], plain)
    for wrong in (lambda logprobs: logprobs.mean(), lambda advantages: advantages, lambda: 1 / 0):
        with pytest.raises(RunError, match=r"algorithm\.loss"):
            await learn(wrong)
