"""Whole runs on a tiny model."""

import importlib.metadata
import json

import datasets
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import rollwright
from rollwright.chat.chat import Chat
from rollwright.engines.builtin import core, sampler
from rollwright.engines.builtin.engine import BuiltinEngine
from rollwright.models.sampling_view import SamplingView
from rollwright.models.views import frozen_copy
from tests import tiny
from tests.conftest import letters, rows_of


def rollouts_of(result, step=1):
    return rows_of(result.out / "rollouts" / f"train_rollout_{step}.jsonl")


def model_that_prefers(folder, *tokens):
    model = tiny.make_model("gpt2", spread=0.05, tie_word_embeddings=False)
    with torch.no_grad():
        model.transformer.ln_f.bias[0] = 10
        model.lm_head.weight[list(tokens), 0] = 0.5
    model.generation_config.eos_token_id = [tiny.EOS, tiny.END]
    return tiny.save_model(folder, model)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_reward_rises_and_the_exported_model_has_learned(run_settings, dtype):
    run_settings["model"]["dtype"] = dtype
    result = rollwright.train(run_settings, steps=16, optim={"lr": 5e-3}, eval={"holdout": 0.2})
    rewards = [row["reward/mean"] for row in result.metrics]
    assert sum(rewards[:3]) / 3 < 0.4 < 1 < sum(rewards[-3:]) / 3
    assert all(
        row["mismatch/max_abs"] < 5e-4 if dtype == "float32" else row["mismatch/k3_kl"] < 5e-3 for row in result.metrics
    )
    assert [row["step"] for row in result.evaluations] == [0, 10, 16]

    model = transformers.AutoModelForCausalLM.from_pretrained(result.model_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.model_path)
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": "1+1=?"}], add_generation_prompt=True, return_tensors="pt"
    )
    response = tokenizer.decode(model.generate(**ids, max_new_tokens=6)[0, -6:])
    assert letters(response)["score"] >= 1


@pytest.mark.parametrize("family", tiny.FAST + tiny.SLOW)
def test_each_family_trains_from_a_folder(run_settings, tmp_path, family):
    name = tiny.save_model(tmp_path / family, tiny.make_model(family))
    run_settings["rollout"] |= {"samples_per_prompt": 2, "max_new_tokens": 3}
    result = rollwright.train(run_settings, model=name, reward=lambda rollout: rollout.segments[0].ids.sum())
    assert [row["optim/updates"] for row in result.metrics] == [1, 1]
    assert max(row["mismatch/max_abs"] for row in result.metrics) < 5e-4


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0.6}, {"temperature": 1.5}, {"top_p": 0.8}, {"top_k": 5}, {"temperature": 0}]
)
def test_sampler_and_learner_agree_under_any_sampling(run_settings, sampling):
    result = rollwright.train(run_settings, rollout=sampling, reward=lambda rollout: int(rollout.id[-1]))
    assert all(row["mismatch/max_abs"] < 5e-4 and not row["mismatch/probed"] for row in result.metrics)


@pytest.mark.parametrize("preset", ["grpo", "ppo"])
def test_only_the_devices_thread_computes(run_settings, tmp_path, preset):
    operators = set()

    class Watch(TorchDispatchMode):  # it sees only the thread that enters it
        def __torch_dispatch__(self, operator, types, args, kwargs):
            operators.add(str(operator))
            return operator(*args, **kwargs)

    settings = {"algorithm": {"preset": preset, "kl_coef": 0.01}, "eval": {"holdout": 0.2}}
    rollwright.train(run_settings, **settings, steps=1)  # imports make tensors too
    with Watch():
        assert len(rollwright.train(run_settings, **settings, out=tmp_path / "watched").metrics) == 2
    assert not operators


def test_the_run_folder_holds_what_the_docs_say(run_settings):
    result = rollwright.train(run_settings, eval={"data": run_settings["data"], "allow_overlap": True})
    record = json.loads((result.out / "run.json").read_text())
    assert (record["format_version"], record["config"]["rollout"]["max_new_tokens"]) == (1, 6)
    assert record["packages"]["torch"] == importlib.metadata.version("torch")
    assert [
        (row["step"], row["weights/version"], row["groups/drawn"], row["groups/trained"]) for row in result.metrics
    ] == [
        (1, 1, 4, 4),
        (2, 2, 8, 8),
    ]
    assert [(row["group_id"], row["fate"]) for row in rows_of(result.out / "ledger.jsonl")] == [
        (n, "trained") for n in range(8)
    ]
    rollouts = rollouts_of(result)
    assert len(rollouts) == 16
    assert sum(len(row["response_ids"]) for row in rollouts) == result.metrics[0]["tokens/generated"]
    assert sum(row["reward"]["score"] for row in rollouts) / 16 == pytest.approx(result.metrics[0]["reward/mean"])
    assert all(len(row["logprobs"]) == len(row["response_ids"]) and row["prompt"].endswith("=?") for row in rollouts)
    assert len(rows_of(result.out / "rollouts" / "eval_rollout_2.jsonl")) == 10
    assert [path.name for path in (result.out / "checkpoints").iterdir()] == ["step-2"]


def test_data_may_be_a_list_or_a_dataset_and_a_reward_a_closure(run_settings, tmp_path):
    rows, seen = rows_of(run_settings["data"]), []

    def reward(response, label):
        seen.append(label)
        return letters(response)

    sources = {"file": run_settings["data"], "list": rows, "dataset": datasets.Dataset.from_list(rows)}
    results = [
        rollwright.train(run_settings, data=data, reward=reward, out=tmp_path / n) for n, data in sources.items()
    ]
    assert len(seen) == 3 * 2 * 16
    assert len({str([row["response_ids"] for row in rollouts_of(result, 2)]) for result in results}) == 1


def test_an_unusual_split_of_a_word_reaches_the_learner_unchanged(run_settings, tmp_path, trained_segments):
    a, b = tiny.WORDS.index("a"), tiny.WORDS.index("b")
    result = rollwright.train(run_settings, steps=1, model=model_that_prefers(tmp_path / "model", a, b))
    rollouts, tokenizer = rollouts_of(result), tiny.make_tokenizer()
    assert any(
        tokenizer.encode(row["response"])[1:] != row["response_ids"] for row in rollouts if "ab" in row["response"]
    )
    assert [each.ids[each.mask].tolist() for each in trained_segments] == [row["response_ids"] for row in rollouts]
    assert all(each.ids[~each.mask].tolist().count(tiny.BOS) == 1 for each in trained_segments)


def test_either_end_id_stops_a_rollout_and_is_trained_though_one_is_the_pad(run_settings, tmp_path, trained_segments):
    result = rollwright.train(run_settings, steps=1, model=model_that_prefers(tmp_path / "model", tiny.EOS, tiny.END))
    assert {row["finish_reason"] for row in rollouts_of(result)} == {"stop"}
    assert {(each.ids[-1], each.mask[-1]) for each in trained_segments} == {(tiny.EOS, True), (tiny.END, True)}
    assert not any("<end>" in row["response"] or "</s>" in row["response"] for row in rollouts_of(result))


def test_ids_beyond_the_tokenizer_are_sampled_and_trained(run_settings, tmp_path):
    name, beyond = model_that_prefers(tmp_path / "model", tiny.VOCABULARY - 1), tiny.VOCABULARY - 1
    result = rollwright.train(
        run_settings, model=name, rollout={"stop": ["??"]}, reward=lambda rollout: int(rollout.id[-1])
    )
    assert sum(row["response_ids"].count(beyond) for row in rollouts_of(result)) > 30
    assert result.metrics[-1]["optim/updates"] == 1


def test_the_models_generation_config_does_not_override_the_run(run_settings, tmp_path):
    name = tiny.save_model(tmp_path / "model")
    (tmp_path / "model" / "generation_config.json").write_text('{"top_k": 1, "temperature": 0.01}')
    result = rollwright.train(run_settings, model=name)
    assert len({row["response"] for row in rollouts_of(result) if row["rollout_id"].startswith("0.")}) > 1


def test_a_response_ends_at_the_models_context(run_settings):
    result = rollwright.train(run_settings, data=["x" * 119], steps=1)  # the template adds 6 tokens
    assert result.metrics[0]["response/max_length"] == 128 - 125


def test_long_prompts_are_left_out_and_counted_on_request(run_settings, capsys):
    result = rollwright.train(run_settings, data={"path": ["a", "x" * 200, "b"], "max_prompt_tokens": 50})
    assert "Left out 1 of 3 prompts" in capsys.readouterr().err
    assert {row["prompt"] for row in rollouts_of(result)} == {"a", "b"}


def test_reasoning_that_the_template_opened_is_not_the_answer(run_settings, monkeypatch):
    run_settings["model"]["chat_template_kwargs"] = {"opening": "<think>\n"}
    monkeypatch.setattr(Chat, "decode", lambda self, ids: "it is 4")
    result = rollwright.train(
        run_settings, reward=lambda answer, reasoning: {"score": len(answer), "n": len(reasoning)}
    )
    assert (result.metrics[0]["reward/mean"], result.metrics[0]["reward/parts/n"]) == (0, 7)


def test_a_step_without_signal_reports_a_probe_and_three_get_a_warning(run_settings, capsys):
    row = rollwright.train(run_settings, steps=4, reward=lambda: 0.35).metrics[-1]
    assert capsys.readouterr().err.count("100% of the groups have equal rewards") == 1
    assert (row["reward/no_signal"], row["tokens/computed"], row["mismatch/probed"]) == (1, 0, 1)
    assert row["mismatch/tokens"] > 0
    assert row["mismatch/max_abs"] < 5e-4


def test_failed_rewards_are_counted_and_a_failed_group_is_replaced(run_settings, capsys):
    def reward(rollout, response):
        if rollout.id.startswith("1.") or rollout.id == "2.0":
            raise KeyError("flaky")
        return float("nan") if rollout.id == "2.1" else 1 + int(rollout.id[-1])

    result = rollwright.train(run_settings, steps=1, reward=reward)
    (row,) = result.metrics
    assert (row["groups/drawn"], row["groups/trained"], row["groups/failed"], row["reward/failures"]) == (5, 4, 1, 6)
    assert row["reward/mean"] == pytest.approx((3 * 10 + 7) / 14)
    (failed,) = [row for row in rows_of(result.out / "ledger.jsonl") if row["fate"] == "failed"]
    assert (failed["group_id"], failed["reason"].splitlines()[-1]) == (1, "KeyError: 'flaky'")
    assert "Left out 6 rollouts with no reward" in capsys.readouterr().err
    assert (row["response/retries"], len(rows_of(result.out / "rollouts/dropped_rollout_1.jsonl"))) == (6, 4)


@pytest.mark.parametrize("evaluation", [{}, {"holdout": 0.2}])
def test_a_reward_that_always_raises_stops_the_run_with_its_own_traceback(run_settings, evaluation):
    with pytest.raises(rollwright.RunError, match=r"(?s)test_train\.py.*ZeroDivisionError"):
        rollwright.train(run_settings, reward=lambda: 1 / 0, eval=evaluation)
    assert len(rollwright.train(run_settings).metrics) == 2, "with nothing recorded, the folder takes a mended run"


def test_an_engine_that_keeps_old_weights_is_noticed(run_settings, monkeypatch, capsys):
    def keep_packed_copies(self, version):
        self._version = version

    async def stay_awake(self):
        pass

    monkeypatch.setattr(BuiltinEngine, "set_version", keep_packed_copies)
    monkeypatch.setattr(BuiltinEngine, "sleep", stay_awake)
    monkeypatch.setattr(core, "SamplingView", lambda policy, **_: SamplingView(frozen_copy(policy)))
    with pytest.raises(rollwright.RunError, match=r"(?s)3 steps in a row.*old or partly updated weights"):
        rollwright.train(run_settings, steps=9, optim={"lr": 0.01})
    assert [row["optim/updates"] for row in rows_of(run_settings["out"] / "metrics.jsonl")] == [1, 0, 0, 0]
    assert capsys.readouterr().err.count("The update was skipped") == 2


def test_an_engine_with_other_weights_is_noticed_before_any_step(run_settings, monkeypatch):
    def with_a_wrong_head(policy, **_):
        policy = frozen_copy(policy)
        policy.model.model.norm.weight.mul_(2)
        return SamplingView(policy)

    rollwright.train(run_settings)
    monkeypatch.setattr(core, "SamplingView", with_a_wrong_head)
    for out in (run_settings["out"], run_settings["out"].with_name("new")):  # after a restart, and at the start
        with pytest.raises(rollwright.RunError, match="Before any training"):
            rollwright.train(run_settings, steps=3, out=out)


def test_drawing_from_the_wrong_distribution_is_warned_of(run_settings, tmp_path, monkeypatch, capsys):
    name = tiny.save_model(tmp_path / "sharp", tiny.make_model(spread=0.5))
    options = {"model": name, "steps": 1, "reward": lambda rollout: int(rollout.id[-1])}
    rollwright.train(run_settings, **options)
    assert "wrong distribution" not in capsys.readouterr().err
    monkeypatch.setattr(sampler, "keep_top", lambda probabilities, *limits: torch.ones_like(probabilities))
    result = rollwright.train(run_settings, out=tmp_path / "wrong", **options)
    assert result.metrics[0]["mismatch/max_abs"] < 5e-4
    assert "wrong distribution" in capsys.readouterr().err
