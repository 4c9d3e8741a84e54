"""What `model.dtype = "auto"` takes on a CPU, for a new run and for one that goes on."""

import json

import pytest

import rollwright
from rollwright.config import read_config
from rollwright.memory.target import Target
from rollwright.runtime import cpu
from tests.conftest import rows_of


@pytest.fixture
def on_cpu(monkeypatch):
    def pretend(*words, cap=""):
        monkeypatch.setattr(cpu, "_description", lambda: frozenset(words))
        monkeypatch.setattr(cpu, "os", type("os", (), {"environ": {"ONEDNN_MAX_CPU_ISA": cap}}))

    return pretend


def type_of(result):
    """The stored type, which must be the one that the weights had."""
    stored = json.loads((result.out / "run.json").read_text())["dtype"]
    assert json.loads((result.model_path / "config.json").read_text())["dtype"] == stored
    return stored


@pytest.mark.parametrize(
    ("words", "cap", "settings", "expected"),
    [
        (["avx2"], "", {}, "float32"),
        (["avx512f", "avx512_vnni"], "", {}, "float32"),
        (["avx512f", "avx512_bf16"], "", {}, "bfloat16"),
        (["avx512f", "avx512_bf16", "amx_bf16"], "AVX512_CORE_AMX", {}, "bfloat16"),
        (["avx512f", "avx512_bf16"], "avx2", {}, "float32"),
        (["avx512f", "avx512_bf16"], "", {"engine.kind": "vllm"}, "float32"),
        (["avx512f", "avx512_bf16"], "", {"model.dtype": "float32"}, "float32"),
        (["avx512f", "avx512_bf16"], "", {"cluster.learners": 2}, "bfloat16"),
        (["avx2"], "", {"cluster.learners": 2}, "float32"),
    ],
)
def test_auto_is_bfloat16_only_where_that_is_fast(on_cpu, run_settings, words, cap, settings, expected):
    on_cpu(*words, cap=cap)
    assert Target.to_check(read_config(run_settings, settings)).dtype == expected


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_run_that_began_in_float32_stays_in_it(on_cpu, run_settings, is_stored):
    on_cpu("avx2")
    record = rollwright.train(run_settings, steps=1).out / "run.json"
    if not is_stored:
        record.write_text(json.dumps({k: v for k, v in json.loads(record.read_text()).items() if k != "dtype"}))
    on_cpu("avx512_bf16")
    assert Target.to_check(read_config(run_settings, {})).dtype == "float32"
    assert type_of(rollwright.train(run_settings)) == "float32"
    assert type_of(rollwright.train(run_settings, steps=1, fresh=True)) == "bfloat16"


def test_eval_scores_a_float32_run_as_the_run_did(on_cpu, run_settings, tmp_path):
    on_cpu("avx2")
    run = rollwright.train(settings := run_settings | {"steps": 1, "eval": {"holdout": 0.4}})
    on_cpu("avx512_bf16")
    for step, changes in enumerate([{}, {"model": str(run.model_path), "out": tmp_path / "elsewhere"}]):
        rollwright.evaluate(settings, save=(saved := tmp_path / f"{step}.jsonl"), **changes)
        own = rows_of(run.out / f"rollouts/eval_rollout_{step}.jsonl")
        assert [row["logprobs"] for row in rows_of(saved)] == [pytest.approx(row["logprobs"], abs=1e-5) for row in own]


def test_a_run_in_bfloat16_goes_on_and_is_replayed_on_any_cpu(on_cpu, run_settings, tmp_path, capsys):
    on_cpu("avx512_bf16")
    rollwright.train(run_settings, steps=1, batches={"save": True})
    source = rollwright.train(run_settings, batches={"save": True})
    assert type_of(source) == "bfloat16"
    on_cpu("avx2")
    replay = rollwright.train(run_settings, out=tmp_path / "replay", batches={"replay": source.out})
    assert (type_of(replay), [row["optim/updates"] for row in replay.metrics]) == ("float32", [1, 1])
    assert replay.metrics[0]["mismatch/max_abs"] > 5e-4
    assert "sampler and learner" not in "".join(capsys.readouterr())
    assert type_of(rollwright.train(run_settings, steps=3)) == "float32"
