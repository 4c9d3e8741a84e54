"""The checks that users run on their plugins, and runs with each kind of plugin."""

import random
import select
import socket

import pytest
import torch
import transformers

import rollwright
from rollwright import InputError, RunError, contracts, extensions
from rollwright.algorithms import advantages, losses
from rollwright.commands import main
from rollwright.extensions import Generation
from tests.agents import rig
from tests.conftest import rows_of


class Plain:
    """An engine on transformers' own forward."""

    def __init__(self, model, fault=None):
        self.fault, self.model = fault, transformers.AutoModelForCausalLM.from_pretrained(model)

    async def load(self, folder):
        if self.fault != "stale":
            self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    async def generate(self, request):
        sampling, ids, logprobs = request.sampling, [], []
        dice = torch.Generator().manual_seed(0 if self.fault == "one seed" else request.seed)
        while len(ids) < sampling.max_new_tokens:
            logits = self.model(torch.tensor([[*request.ids, *ids]])).logits[0, -1].detach()
            scores = (logits / sampling.logprob_temperature).log_softmax(-1)
            ids.append(
                int(torch.multinomial(scores.exp(), 1, generator=dice) if sampling.temperature else scores.argmax())
            )
            logprobs.append((logits.log_softmax(-1) if self.fault == "raw" else scores)[ids[-1]])
            if ids[-1] in sampling.stop_ids and self.fault != "no stop":
                return Generation(ids, logprobs, (), "stop")
        return Generation(ids, logprobs, (), "length")


def test_an_evaluation_samples_with_the_engine_of_the_config(run_settings):
    made = []

    def engine(model):
        made.append(model)
        return Plain(model)

    assert rollwright.evaluate(run_settings, engine={"kind": engine}) == rollwright.evaluate(run_settings)
    assert made == [run_settings["model"]["name"]]


def test_an_evaluation_leaves_running_servers_alone(run_settings, caplog):
    with socket.create_server(("127.0.0.1", 0)) as server:
        engine = {"kind": "vllm", "urls": [f"http://127.0.0.1:{server.getsockname()[1]}"], "start_timeout": 1}
        assert rollwright.evaluate(run_settings, engine=engine) == rollwright.evaluate(run_settings)
        assert not select.select([server], [], [], 0)[0]
    assert "engine.urls may hold other weights" in caplog.text


def test_a_sound_engine_passes_and_trains(run_settings, model_folder):
    contracts.check_engine(Plain, model_folder)
    metrics = rollwright.train(**run_settings, engine={"kind": Plain}).metrics
    assert [step["mismatch/max_abs"] < 5e-4 and step["optim/grad_norm"] > 0 for step in metrics] == [True, True]


def test_an_engine_that_raises_is_made_anew_with_the_weights_of_the_step(run_settings):
    crashes = []

    class Fragile(Plain):
        async def generate(self, request):
            if crashes:
                raise crashes.pop()
            return await super().generate(request)

    def crash_soon(step):
        crashes.extend([OSError("gone")] * (step == 1))

    _, second = rollwright.train(**run_settings, engine={"kind": Fragile}, callbacks={"on_step": crash_soon}).metrics
    assert second["engine/restarts"] == 1 and second["mismatch/max_abs"] < 5e-4


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("stale", "loaded changed weights"),
        ("raw", "temperature': 0.6"),
        ("one seed", "four seeds"),
        ("no stop", "stop id"),
    ],
)
def test_a_faulty_engine_is_found_out(model_folder, fault, message):
    with pytest.raises(InputError, match=message):
        contracts.check_engine(Plain, model_folder, fault=fault)


def test_every_built_in_keeps_the_contracts():
    for name in advantages.BUILTINS.keys() - {"none"}:
        contracts.check_advantage(name)
    for name in losses.BUILTINS:
        contracts.check_loss(name)
    contracts.check_filter("dapo")
    assert contracts.check_reward("gsm8k", {"prompt": "2+2", "label": 4}, ["#### 4", "#### 5"]) == [1, 0]


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda: contracts.check_data(lambda: [str(random.random())]), "other rows the second time"),
        (lambda: contracts.check_data(lambda: 5), "must return or yield rows"),
        (lambda: contracts.check_data(lambda size: ["a"]), r"`def rows\(held_out=False"),
        (lambda: contracts.check_reward(lambda response: int(response), "a", ["1"]), "no score to the response ''"),
        (lambda: contracts.check_filter(lambda group: None), "True or False"),
        (lambda: contracts.check_filter(lambda args, group: True), r"`def keep\(group\) -> bool`"),
        (lambda: contracts.check_advantage(lambda scores: [each / max(scores) for each in scores]), "ZeroDivision"),
        (lambda: contracts.check_loss(lambda logprobs: logprobs.sum()), "not yet summed"),
        (lambda: contracts.check_loss(lambda logprobs: logprobs / len(logprobs)), "depends on the others"),
        (lambda: contracts.check_loss(lambda logprobs, old_logprobs: (logprobs - old_logprobs).exp()), "Clamp"),
        (lambda: contracts.check_callback(lambda trainer: 0), "It can ask for: step, metrics, groups, out"),
        (lambda: contracts.check_callback(lambda metrics: metrics["mine"]), "KeyError"),
        (lambda: contracts.check_engine(dict, "model"), r"needs a method `async def generate\(self, request\)`"),
    ],
    ids=range(13),
)
def test_a_broken_contract_is_named(check, message):
    with pytest.raises(InputError, match=message):
        check()


def test_a_loss_is_tried_with_the_settings_of_its_preset():
    seen = set()
    contracts.check_loss(lambda logprobs, config: seen.add(config.clip_high) or -logprobs, preset="dapo")
    assert seen == {0.28}


def test_an_agent_is_tried_on_written_replies(tmp_path):
    def look():
        return "y"

    rollout = contracts.check_agent({"tools": [look]}, model := rig.save_caller(tmp_path), "?", [rig.LOOK, "z"])
    assert (rig.results_of(rollout), rollout.response) == (["y"], "z")
    with pytest.raises(InputError, match="ZeroDivisionError"):
        contracts.check_agent(lambda prompt, policy: 1 / 0, model, "?")


def test_a_data_source_and_callbacks_are_named_like_rewards(tmp_path, model_folder):
    (tmp_path / "mine.py").write_text(
        "import json\n"
        "def rows(count=2, held_out=False):\n"
        "    for n in range(count):\n"
        "        yield {'prompt': f'{n}+{int(held_out)}', 'label': n}\n"
        "async def heard(step, metrics, groups, out):\n"
        "    with open(out / 'heard.jsonl', 'a') as file:\n"
        "        print(json.dumps([step, metrics.get('dataset'), [g.prompt.content for g in groups]]), file=file)\n"
    )
    (tmp_path / "c.toml").write_text(
        f'out = "run"\nmodel = "{model_folder}"\nreward = "exact"\nsteps = 1\n'
        'data = { path = "mine.py:rows", task_options = { count = 1 } }\neval = { data = "mine.py:rows" }\n'
        "rollout = { prompts_per_step = 1, max_new_tokens = 2 }\n"
        'callbacks = { on_step = ["mine.py:heard"], on_evaluation = "mine.py:heard" }\n'
    )
    assert main(["train", str(tmp_path / "c.toml")]) == 0
    held_out = ["mine.py:rows", ["0+1"]]
    assert rows_of(tmp_path / "run" / "heard.jsonl") == [[0, *held_out], [1, None, ["0+0"]], [1, *held_out]]


def test_a_callback_that_fails_ends_the_run_with_a_checkpoint(run_settings):
    with pytest.raises(RunError, match=r"(?s)callback lambda failed.*ZeroDivisionError"):
        rollwright.train(**run_settings, callbacks={"on_step": [lambda: 1 / 0]})
    assert (run_settings["out"] / "checkpoints" / "step-1").is_dir()
    assert [step["step"] for step in rollwright.train(**run_settings).metrics] == [1, 2]


def test_the_protocols_name_what_is_really_offered():
    from rollwright.algorithms import batch
    from rollwright.rewards.conventions import CONVENTIONS
    from rollwright.runs import callbacks
    from rollwright.runtime.plugins import Parameters

    offered = {
        extensions.Advantage: batch.ARGUMENTS,
        extensions.Loss: losses.ARGUMENTS,
        extensions.Callback: callbacks.ARGUMENTS,
        extensions.Reward: set(CONVENTIONS["rollwright"].arguments)
        - {"extra_info", "row", "model_answer", "model_reasoning"},
    }
    for protocol, names in offered.items():
        assert Parameters(protocol.__call__).named.keys() - {"self"} == set(names)
