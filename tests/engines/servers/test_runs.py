"""Whole runs and checks on stand-ins that the run launches."""

import sys

import pytest

import rollwright
from rollwright.commands import main
from rollwright.deployment import local
from rollwright.engines.config import EngineConfig, EngineSpec
from rollwright.engines.lmdeploy import Lmdeploy
from rollwright.engines.servers.preflight import require_environment
from rollwright.engines.sglang import Sglang
from rollwright.engines.vllm import Vllm
from tests.engines.servers import standins
from tests.engines.servers.rig import StandInHost, spec_of

LORA = {"lora": {"rank": 4}, "optim": {"lr": 0.02}}


@pytest.fixture
def host(device, monkeypatch):
    """The stand-ins compute on the CPU, and need nothing installed."""
    monkeypatch.setattr(local, "Host", lambda: made)
    for backend in (Vllm, Sglang):
        monkeypatch.setattr(backend, "requirements", lambda _: {})
    monkeypatch.setattr(Sglang, "__init__", lambda *given: super(Sglang, given[0]).__init__(*given[1:]))
    monkeypatch.setattr(EngineSpec, "on_gpu", False)
    made, spawn = StandInHost(device), StandInHost.spawn

    async def remembering(*given):
        await spawn(made, *given)
        made.started.append(made.servers[-1])
        made.servers[-1].flags["enable_sleep_mode"] = True

    made.started, made.spawn = [], remembering
    return made


def calls_of(host):
    return [call.partition("?")[0].rpartition("/")[2] for server in host.started for call in server.calls]


def assert_agreed(rows):
    assert all(row["mismatch/max_abs"] < 5e-4 and row["optim/grad_norm"] > 0 for row in rows)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_under_lora_only_the_adapter_travels(kind, host, run_settings, capsys):
    assert_agreed(rollwright.train(run_settings, engine={"kind": kind}, **LORA, steps=3).metrics)
    assert not {"collective_rpc", "update_weights_from_disk"} & set(calls_of(host))
    said = capsys.readouterr().out
    assert f"engine   {kind}; weights go by adapter, the fastest way\nsync     1 MB, which took" in said


def test_an_adapter_that_the_server_cannot_load_is_merged_and_the_run_says_why(host, run_settings, capsys):
    lora = {"rank": 4, "targets": ["q_proj"]}
    assert_agreed(rollwright.train(run_settings, engine={"kind": "sglang"}, lora=lora, optim={"lr": 0.02}).metrics)
    assert "enable_lora" not in host.started[0].flags
    assert "weights go by disk, because sglang would drop parts of an adapter" in capsys.readouterr().out
    with pytest.raises(rollwright.InputError, match=r'"adapter", which this engine does not offer here: sglang would'):
        rollwright.train(run_settings, engine={"kind": "sglang", "transport": "adapter"}, lora=lora, fresh=True)


@pytest.mark.parametrize("limit", [1e-4, 1e3])
def test_a_server_that_takes_an_adapter_and_ignores_it_is_found_out(host, run_settings, monkeypatch, caplog, limit):
    run_settings["guard"] = {"max_mismatch_kl": limit}

    def ignore(server, name, folder):
        server.adapters[name] = standins.tiny.make_engine(standins.wrap_model(server.model), server._device)
        return {}

    monkeypatch.setattr(standins.StandIn, "load_adapter", ignore)
    assert_agreed(rollwright.train(run_settings, engine={"kind": "vllm"}, **LORA).metrics)
    assert "by adapter (k3 KL" in caplog.text and "so they go by disk" in caplog.text


def test_a_server_that_dies_as_it_loads_comes_back_with_the_newest_adapter(host, run_settings, monkeypatch):
    def fail_once(server, name, folder):
        loads.append(folder)
        return standins.refusal("dying", 500) if len(loads) == 5 else load(server, name, folder)

    loads, load = [], standins.StandIn.load_adapter
    monkeypatch.setattr(standins.StandIn, "load_adapter", fail_once)
    rows = rollwright.train(run_settings, engine={"kind": "vllm"}, **LORA, steps=4).metrics
    assert_agreed(rows)
    assert (len(host.started), rows[-1]["engine/restarts"]) == (2, 1)


def test_rollouts_are_cut_off_at_the_servers_context_and_a_prompt_beyond_it_is_refused(host, run_settings, caplog):
    run_settings["rollout"]["max_new_tokens"] = 200
    rows = rollwright.train(run_settings, engine={"kind": "vllm", "options": {"max_model_len": 24}}).metrics
    assert_agreed(rows)
    assert all(row["response/max_length"] < 24 and row["response/truncated"] > 0 for row in rows)
    assert "The server's context is 24 tokens" in caplog.text
    with pytest.raises(rollwright.InputError, match="context is 4 tokens, and the longest prompt has"):
        rollwright.train(run_settings, engine={"kind": "vllm", "options": {"max_model_len": 4}}, fresh=True)


@pytest.fixture
def check(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("prompt,label\n1+1=?,2\n")

    def run(*flags):
        common = "--data", "rows.csv", "--reward", "exact", "--model.device", "cpu", "--rollout.max-new-tokens", "8"
        assert main(["check", "--model", str(model_folder), *common, *flags]) == 0
        assert [each.name for each in tmp_path.iterdir()] == ["rows.csv"]
        return capsys.readouterr().out

    return run


def test_check_samples_from_the_server_and_publishes_an_update_to_it(host, check):
    assert "on the new weights, engine and learner differ" in check("--engine.kind", "vllm")
    assert calls_of(host).count("generate") >= 8
    assert calls_of(host).count("collective_rpc") == 3  # the test of the transport, the start, and the update


def test_check_names_what_the_servers_interpreter_lacks_and_still_tries_the_reward(check):
    said = check("--engine.kind", "vllm", "--engine.python", sys.executable)
    assert "vllm.entrypoints.launchers.api_server.entry, from vllm: not installed" in said
    assert "scores: " in said and "The samples are the built-in engine's" in said
    assert "Cannot run /no/python (engine.python)" in check("--engine.kind", "vllm", "--engine.python", "/no/python")


def test_a_run_is_refused_for_a_missing_package_before_the_learner_loads(run_settings, monkeypatch):
    monkeypatch.setattr(local, "build_learner", None)
    with pytest.raises(rollwright.InputError, match="lacks what vllm needs"):
        rollwright.train(run_settings, engine={"kind": "vllm"})


def test_lmdeploys_experts_and_linear_attention_need_packages_that_it_does_not_install(
    model_folder, tmp_path, monkeypatch
):
    (tmp_path / "deep_gemm.py").write_text("")
    (tmp_path / "deep_ep.py").write_text("raise OSError('libnvshmem_host.so is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    backend = Lmdeploy(EngineConfig(kind="lmdeploy", ep=2), spec_of(model_folder, is_hybrid=True))
    with pytest.raises(rollwright.InputError) as raised:
        require_environment(backend, imports=True)
    for line in ("DeepEP: OSError: libnvshmem_host.so", "DeepGEMM: AttributeError", "flash-linear-attention: not inst"):
        assert line in str(raised.value)


def test_under_sft_a_server_sleeps_between_evaluations_and_needs_no_room_for_the_responses(
    host, model_folder, tmp_path
):
    rows = [{"prompt": f"{n}+1=?", "response": "yes " * 15, "label": "y"} for n in range(10)]
    engine, rollout = {"kind": "vllm", "options": {"max_model_len": 40}}, {"max_new_tokens": 1}
    settings = {"steps": 8, "optim": {"lr": 3e-2}, "eval": {"holdout": 0.2, "every": 4}, "out": tmp_path / "run"}
    result = rollwright.sft(model=model_folder, data=rows, reward="exact", engine=engine, rollout=rollout, **settings)
    assert [row["accuracy"] for row in result.evaluations][::2] == [0, 1]
    assert calls_of(host).count("sleep") == 2
