"""What `model.name` takes besides a whole model: adapters, run folders, checkpoints, and models in memory."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import rollwright
from rollwright import InputError
from tests import tiny
from tests.conftest import letters, rows_of, small_run

IDS = torch.tensor([tiny.make_tokenizer().encode("u:1+2=?<end>a:it is 3")])


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def with_adapter(base, **options):
    torch.manual_seed(1)
    adapted = peft.get_peft_model(
        base, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"]} | options)
    )
    with torch.no_grad():
        for weight in adapted.parameters():
            weight.add_(0.1 * torch.randn_like(weight) * weight.requires_grad)
    return adapted.eval()


def assert_samples_from(model, name, tmp_path, prompt="<s>u:1+2<end>a:", **settings):
    saved = tmp_path / "rollouts.jsonl"
    saved.unlink(missing_ok=True)
    rollwright.evaluate(model=name, data=["1+2"], reward=letters, rollout={"max_new_tokens": 6}, save=saved, **settings)
    (row,) = rows_of(saved)
    ids = tiny.make_tokenizer().encode(prompt, add_special_tokens=False)
    plain = tiny.plain_logprobs(model, tiny.unscored(ids, row["response_ids"]))
    assert row["logprobs"] == pytest.approx(plain.tolist(), abs=1e-4)


def assert_same_model(first, second):
    torch.testing.assert_close(first(IDS).logits, second(IDS).logits, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model_folder):
    """A run of all weights and one of an adapter, each with a checkpoint for both of its steps."""
    made = {}
    for kind, more in {"whole": {}, "lora": {"lora": {"rank": 4}, "optim": {"lr": 3e-2}}}.items():
        settings = small_run(tmp_path_factory.mktemp(kind), model_folder) | more
        made[kind] = rollwright.train(**settings, checkpoint={"every": 1}, **{"data.system_prompt": "hi"}).out
    return made


@pytest.mark.parametrize("kind", ["whole", "lora"])
@pytest.mark.parametrize("part", ["", "checkpoints/step-2"])
def test_a_run_and_its_checkpoint_are_its_model_with_its_system_prompt(runs, kind, part, tmp_path):
    assert_samples_from(load(runs[kind] / "model"), runs[kind] / part, tmp_path, "<s>s:hi<end>u:1+2<end>a:")


def test_a_run_that_has_gone_on_since_its_export_is_its_last_checkpoint(runs, tmp_path):
    run = Path(shutil.copytree(runs["whole"], tmp_path / "run"))
    trained = load(runs["whole"] / "model")
    tiny.save_model(run / "model", tiny.make_model(seed=5))
    record = json.loads((run / "model/rollwright.json").read_text())
    (run / "model/rollwright.json").write_text(json.dumps(record | {"step": 1}))
    assert_samples_from(trained, run, tmp_path, "<s>s:hi<end>u:1+2<end>a:")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True},
        {"use_dora": True},
        {"modules_to_save": ["norm", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
    ],
    ids=str,
)
def test_an_adapter_of_pefts_is_scored_and_trained_further(run_settings, model_folder, tmp_path, options):
    adapted = with_adapter(load(model_folder), **options)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert_samples_from(adapted, tmp_path / "adapter", tmp_path)
    result = rollwright.train(**run_settings | {"model": tmp_path / "adapter", "steps": 1, "optim.lr": 0.0}, lora={})
    assert_same_model(adapted, load(result.model_path))
    assert_same_model(adapted, load(result.out / "adapter"))
    rank = json.loads((result.out / "adapter/adapter_config.json").read_text())["r"]
    assert rank == (4 if options.keys() <= {"use_rslora"} else 16)


def test_training_goes_on_in_the_adapter_and_the_reference_is_where_it_began(runs, run_settings, model_folder, capsys):
    settings = run_settings | {"model": runs["lora"], "lora": {}, "algorithm": {"kl_coef": 0.1}, "optim": {"lr": 1e-2}}
    result = rollwright.train(**settings)
    assert "set-up   data.system_prompt as in the model's training" in capsys.readouterr().out
    assert result.metrics[0]["loss/kl"] == 0 < result.metrics[1]["loss/kl"]
    stored = json.loads((result.out / "adapter/adapter_config.json").read_text())
    assert (stored["r"], stored["base_model_name_or_path"]) == (4, model_folder)
    assert_same_model(load(result.out / "adapter"), load(result.model_path))

    longer = rollwright.train(**settings | {"steps": 3})
    whole = rollwright.train(**settings | {"steps": 3, "out": result.out.with_name("whole")})
    assert longer.metrics[2]["loss/kl"] == whole.metrics[2]["loss/kl"]
    assert json.loads((longer.out / "run.json").read_text())["config"]["data"]["system_prompt"] == "hi"


def test_without_lora_the_adapter_is_merged_and_all_weights_train(runs, run_settings):
    result = rollwright.train(**run_settings | {"model": runs["lora"], "optim": {"lr": 0.0}})
    assert_same_model(load(runs["lora"] / "model"), load(result.model_path))
    assert not (result.out / "adapter").exists()


def test_an_adapter_trained_on_a_checkpoint_still_loads_once_that_is_gone(runs, run_settings, tmp_path):
    source = Path(shutil.copytree(runs["whole"], tmp_path / "source"))
    result = rollwright.train(**run_settings | {"model": source / "checkpoints/step-1"}, lora={})
    shutil.rmtree(source)
    assert_same_model(load(result.out / "adapter"), load(result.model_path))


@pytest.mark.parametrize("is_adapted", [False, True])
def test_a_model_in_memory_is_trained_as_it_stands_and_left_alone(run_settings, model_folder, tmp_path, is_adapted):
    model = load(model_folder)
    with torch.no_grad():
        model.model.norm.weight.mul_(1.5)  # so it is no longer what its folder holds
    model = with_adapter(model) if is_adapted else model
    before = model(IDS).logits
    assert_samples_from(model, model, tmp_path)
    settings = run_settings | {"model": model, "optim": {"lr": 0.0}} | ({"lora": {}} if is_adapted else {})
    assert_same_model(model, load(rollwright.train(**settings).model_path))
    assert len(rollwright.train(**settings | {"steps": 3}).metrics) == 3
    assert len(list((tmp_path / "run/base").iterdir())) == 1 + is_adapted
    assert torch.equal(model(IDS).logits, before)


def test_a_model_that_came_from_no_folder_needs_its_tokenizer(tmp_path):
    with pytest.raises(InputError, match=r"model=\(model, tokenizer\)"):
        assert_samples_from(None, model := tiny.make_model(), tmp_path)
    assert_samples_from(model, (model, tiny.make_tokenizer()), tmp_path)


def test_an_adapter_whose_base_has_moved_can_be_given_another(model_folder, tmp_path):
    adapted = with_adapter(load(shutil.copytree(model_folder, tmp_path / "old")))
    adapted.save_pretrained(tmp_path / "adapter")
    shutil.rmtree(tmp_path / "old")
    with pytest.raises(InputError, match=r"its base model .*old is not here.*model\.adapter"):
        assert_samples_from(adapted, tmp_path / "adapter", tmp_path)
    assert_samples_from(adapted, {"name": model_folder, "adapter": tmp_path / "adapter"}, tmp_path)
    smaller = tiny.save_model(tmp_path / "smaller", tiny.make_model(num_hidden_layers=1))
    with pytest.raises(InputError, match="Cannot load the adapter"):
        assert_samples_from(adapted, {"name": smaller, "adapter": tmp_path / "adapter"}, tmp_path)


def test_another_rank_and_a_run_without_weights_are_refused(runs, run_settings, tmp_path):
    with pytest.raises(InputError, match=r"lora\.rank is 8, but .* whose rank is 4"):
        rollwright.train(**run_settings | {"model": runs["lora"]}, lora={"rank": 8})
    (tmp_path / "begun").mkdir()
    shutil.copy(runs["lora"] / "run.json", tmp_path / "begun")
    with pytest.raises(InputError, match="has no model and no checkpoint yet"):
        rollwright.train(**run_settings | {"model": tmp_path / "begun"})


def test_a_system_message_that_all_rows_share_is_recorded(model_folder, tmp_path):
    messages = [{"role": "system", "content": "hi"}, {"role": "user", "content": "x"}]
    result = rollwright.sft(model=model_folder, data=[{"prompt": messages, "response": "y"}], out=tmp_path / "run")
    assert_samples_from(load(result.model_path), result.out, tmp_path, "<s>s:hi<end>u:1+2<end>a:")


def test_a_strangers_record_sets_only_how_the_model_is_prompted(model_folder, tmp_path):
    folder = Path(shutil.copytree(model_folder, tmp_path / "model"))
    settings = {"reward.name": "os:abort", "data.system_prompt": "hi"}
    (folder / "rollwright.json").write_text(json.dumps({"format_version": 1, "settings": settings}))
    assert_samples_from(load(folder), folder, tmp_path, "<s>s:hi<end>u:1+2<end>a:")


def test_check_from_python_takes_a_run_and_returns_its_advice(runs, run_settings):
    settings = run_settings | {"model": runs["lora"] / "checkpoints/step-1", "lora": {}, "reward": lambda response: 0}
    advice = rollwright.check(**settings, seconds=5)
    assert any("rollwright sft" in each for each in advice)
    assert not run_settings["out"].exists()


def test_an_adapter_is_never_put_on_a_base_that_has_trained_on(run_settings, tmp_path, caplog):
    first = run_settings | {"out": tmp_path / "first", "optim": {"lr": 1e-2}}
    second = run_settings | {"model": rollwright.train(**first).out, "lora": {"targets": "all-linear"}}
    result = rollwright.train(**second, eval={"holdout": 0.2})
    rollwright.train(**first | {"steps": 3})
    assert_samples_from(load(result.model_path), result.out, tmp_path)
    assert "has changed or is gone" in caplog.text
    with pytest.raises(InputError, match="has changed or is gone"):
        assert_samples_from(None, result.best_path, tmp_path)


def test_a_run_that_holds_its_base_can_be_moved(run_settings, model_folder, tmp_path, caplog):
    result = rollwright.train(**run_settings | {"model": load(model_folder)}, lora={})
    moved = result.out.rename(tmp_path / "moved")
    for part in ("", "checkpoints/step-2"):
        assert_samples_from(load(moved / "model"), moved / part, tmp_path)
    assert "is gone" not in caplog.text
