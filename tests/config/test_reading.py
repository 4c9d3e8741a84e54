import pytest

from rollwright import Config, InputError
from rollwright.config import read_config

BASE = {"model": "org/name", "data": "rows.jsonl", "reward": "math"}


def test_paths_follow_the_file_and_overrides_the_current_folder(tmp_path, monkeypatch):
    home = tmp_path / "project"
    (home / "tiny").mkdir(parents=True)
    (home / "run.toml").write_text('model = "tiny"\n[data]\npath = "a.jsonl"\n[reward]\nname = "r.py:score"\n')
    monkeypatch.chdir(tmp_path)
    config = read_config("project/run.toml", {"eval": {"data": "b.jsonl"}})
    assert (config.model.name, config.reward.name) == (str(home / "tiny"), f"{home / 'r.py'}:score")
    assert (config.data.path, config.eval.data) == (home / "a.jsonl", tmp_path / "b.jsonl")
    assert config.out == home / "runs" / "tiny-a"


def test_a_tilde_that_names_no_user_is_part_of_the_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    config = read_config(BASE, {"data": "~data/a.jsonl", "out": "~/run"})
    assert (config.data.path, config.out) == (tmp_path / "~data/a.jsonl", tmp_path / "home/run")
    with pytest.raises(InputError, match=r"~run\.toml does not exist"):
        read_config("~run.toml", {})


def test_an_override_replaces_one_key_and_its_rival():
    config = read_config({**BASE, "steps": 5, "optim": {"lr": 0.1, "eps": 0.5}}, {"epochs": 1.5, "optim.lr": "2e-5"})
    assert (config.optim.lr, config.optim.eps, config.model.name) == (2e-5, 0.5, "org/name")
    assert config.total_steps(prompts=20) == 4


def test_a_config_object_is_read_back_unchanged():
    config = read_config(BASE, {"steps": 3})
    assert isinstance(config, Config)
    assert read_config(config, {}) == config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout": {"max_new_token": 4}}, "no key 'rollout.max_new_token'. Did you mean rollout.max_new_tokens?"),
        ({"rolout": {"top_k": 4}}, "Did you mean rollout.top_k or eval.top_k?"),
        ({"lr": 1}, "Did you mean optim.lr?"),
        ({"optim": {"learning_rate": 1}}, "Did you mean optim.lr?"),
        ({"step": 1}, "Did you mean steps?"),
        ({"loras": {}}, "no key 'loras'"),
        ({"rollout": 8}, "rollout is a section"),
        ({"steps": 0}, "steps is 0: it should be greater than or equal to 1."),
        ({"steps": True}, "steps is True"),
        ({"optim": {"lr": "nan"}}, "optim.lr is 'nan'"),
        ({"rollout": {"stop": "END"}}, "rollout.stop is 'END': it should be a list."),
        ({"steps": 1, "epochs": 1}, "set steps or epochs, not both"),
        ({"eval": {"data": "a", "holdout": 0.1}}, "not both"),
        ({"optim": {"updates_per_step": 9}}, "each update needs a group"),
        ({"reward": {}}, "reward.name is not set. Give it in the config, or with --reward."),
    ],
)
def test_a_mistake_is_named_with_its_mend(changes, message):
    with pytest.raises(InputError) as error:
        read_config(BASE | changes, {})
    assert message in str(error.value)


def test_bad_toml_names_its_line(tmp_path):
    (tmp_path / "run.toml").write_text("steps = 1\nseed = \n")
    with pytest.raises(InputError, match=r"run\.toml is not valid TOML.*line 2"):
        read_config(tmp_path / "run.toml", {})


def test_a_no_break_space_that_was_pasted_into_a_config_is_named(tmp_path):
    (tmp_path / "run.toml").write_text("steps =\xa01\n", "utf-8")
    with pytest.raises(InputError, match=r"line 1.*no-break spaces"):
        read_config(tmp_path / "run.toml", {})


@pytest.mark.parametrize("none", [0, "0", None])
def test_no_learners_turn_the_whole_cluster_off(none):
    laptop = {"model": "m", "data": "d", "reward": "math"}
    config = read_config(laptop | {"cluster": {"learners": 8, "ep": 8, "agents": 2}}, {"cluster.learners": none})
    assert config == read_config(laptop, {})


def test_a_config_in_one_process_keeps_the_engines_limits():
    engine = {"kind": "vllm", "tp": 2, "cache_gb": 1, "max_running": 4}
    config = read_config({"model": "m", "data": "d", "reward": "math", "engine": engine, "cluster": {}}, {})
    alone = config.in_one_process()
    assert (alone.engine.kind, alone.engine.cache_gb, alone.engine.max_running) == ("builtin", 1, 4)
    assert alone.cluster.learners is None
