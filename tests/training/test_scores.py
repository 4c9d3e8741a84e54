"""No figure that a run shows is better than the truth, and a reward is given what its author meant."""

import json

import pytest

import rollwright
from rollwright import InputError, RunError
from rollwright.commands import main
from tests.conftest import rows_of
from tests.rewards.conftest import grade, scores
from tests.tiny import make_tokenizer


def with_rows(settings, rows, **more):
    return {**settings, "steps": 1, "data": rows, **more}


def test_a_reward_that_names_the_answer_column_gets_the_column(run_settings, capsys):
    rows = [{"question": f"{n}+1=?", "answer": f"never written {n}"} for n in range(8)]
    reward = lambda response, answer: answer in response  # noqa: E731
    result = rollwright.train(**with_rows(run_settings, rows, reward=reward))
    assert result.metrics[0]["accuracy"] == 0
    shown = capsys.readouterr().out
    rendered = make_tokenizer().apply_chat_template(
        [{"role": "user", "content": "0+1=?"}], tokenize=False, add_generation_prompt=True
    )
    assert "\n".join(f"    | {line}" for line in rendered.split("\n")) in shown
    assert "label: 'never written 0'" in shown
    assert "    response = <all that the model wrote>\n" in shown
    assert "    answer = 'never written 0'\n" in shown


@pytest.mark.parametrize(
    ("function", "columns", "got"),
    [
        (lambda answer, label: {"score": 0, "got": answer}, {"answer": "4"}, "a"),
        (lambda answer, label: {"score": 0, "got": answer}, {"answer": "other"}, "a"),
        (lambda answer: {"score": 0, "got": answer}, {"answer": "4"}, "a"),
        (lambda response, answer, label: {"score": 0, "got": answer}, {"answer": "4"}, "a"),
        (lambda response, answer, reasoning: {"score": 0, "got": answer}, {}, "a"),
        (lambda response, answer: {"score": 0, "got": answer}, {"Answer": "4"}, "4"),
        (lambda prompt, response, answer, level: {"score": 0, "got": answer}, {"answer": "4", "level": 1}, "4"),
        (lambda response, **row: {"score": 0, "got": row["answer"]}, {"answer": "4"}, "4"),
        (lambda model_answer, answer: {"score": 0, "got": [model_answer, answer]}, {"answer": "4"}, ["a", "4"]),
        (lambda responses, answer: [{"score": 0, "got": answer}], {"answer": "4"}, "4"),
        (lambda responses, answers: [{"score": 0, "got": answers}], {"answers": ["4"]}, ["4"]),
        (
            lambda model_reasoning, row: {"score": 0, "got": model_reasoning + row["reasoning"]},
            {"reasoning": "g"},
            "rg",
        ),
    ],
)
async def test_a_name_that_fits_both_a_column_and_the_models_text_follows_the_rule(function, columns, got):
    (rollout,) = await grade(function, "<think>r</think>a", **columns)
    assert rollout.reward.parts["got"] == got


@pytest.mark.parametrize(
    ("function", "columns"),
    [
        (lambda response, answer: answer in response, {"solution": "4"}),
        (lambda response, answer, label: answer in response, {"answer": "other"}),
        (lambda response, reasoning: reasoning in response, {"reasoning": "gold"}),
        (lambda responses, answers: [True], {"answer": "4"}),
        (lambda response, answer, question: answer in response, {"question": "2+2?", "solution": "4"}),
        (lambda response, answer: answer in response, {"final_answer": "4", "label": None}),
        (lambda answer, **row: answer in row["response"], {"answer": "4"}),
        (lambda answer, rollout: len(answer) / rollout.max_length, {"answer": "4"}),
        (lambda **row: row["answer"] in row["response"], {"answer": "4"}),
    ],
)
async def test_a_name_that_could_mean_either_is_refused(function, columns):
    with pytest.raises(InputError, match=r"could mean what the model wrote, or .*`model_"):
        await grade(function, "a", **columns)


async def test_a_trl_function_gets_text_for_a_plain_prompt_whatever_its_code_looks_like():
    def either(completions: list[str] | list[list[dict]], **kwargs):
        return [len(each) for each in completions]

    def mentions(completions, **kwargs):
        return [len(each.replace("content", "")) for each in completions]

    assert scores(await grade(either, "abc", "abcde")) == scores(await grade(mentions, "abc", "abcde")) == [3, 5]


async def test_a_trl_function_that_needs_messages_is_told_the_setting():
    def reward(completions):
        return [len(each[0]["content"]) for each in completions]

    with pytest.raises(RunError, match=r'reward.completions = "messages"'):
        await grade({"name": reward, "on_error": {"Exception": 0}}, "abc")
    assert scores(await grade({"parts": [reward], "completions": "messages"}, "abc")) == [3]

    def guarded(completions):
        try:
            return [len(each[0]["content"]) for each in completions]
        except TypeError:
            return [0] * len(completions)

    with pytest.raises(RunError, match=r'reward.completions = "messages"'):
        await grade(guarded, "a", "abc")


def format_correct(response):
    return 1


def check_answer(response):
    return 0


@pytest.mark.parametrize(
    ("reward", "accuracy"),
    [
        ([format_correct, check_answer], None),
        ([lambda: 3, lambda: 5, lambda: 0.5], None),
        (lambda: 2, None),
        ([{"name": "regex", "options": {"pattern": ""}}, check_answer], None),
        ([{"name": "regex", "options": {"pattern": ""}}, "exact"], 0),
        ([format_correct, {"name": check_answer, "is_accuracy": True}], 0),
        ([check_answer, lambda: {"score": 0.5, "accuracy": 1}], 1),
    ],
)
def test_accuracy_is_shown_only_where_it_is_known(run_settings, capsys, reward, accuracy):
    (row,) = rollwright.evaluate(**run_settings | {"reward": reward, "data": [{"prompt": "a", "label": "?!"}]})
    assert row.get("accuracy") == accuracy
    shown = capsys.readouterr().out
    assert ("data: accuracy" in shown) == (accuracy is not None)
    assert "\naccuracy " in shown


def test_a_rollout_whose_reward_failed_is_not_left_out_of_the_accuracy(run_settings, capsys):
    held_out = [{"prompt": f"a{n}", "label": n} for n in range(20)]
    reward = lambda label, prompt: 1 / (not prompt.startswith("a") or label >= 12)  # noqa: E731
    result = rollwright.train(**run_settings | {"steps": 1, "reward": reward, "eval": {"data": held_out, "samples": 2}})
    row = result.evaluations[-1]
    assert (row["accuracy"], row["pass@2"], row["reward/failures"]) == (0.4, 0.4, 24)
    assert row["accuracy_stderr"] == pytest.approx((0.4 * 0.6 / 19) ** 0.5)
    lines = [line for line in capsys.readouterr().out.splitlines() if "40.0%" in line]
    assert len(lines) == 3
    assert all("24 of 40 rollouts not scored" in line for line in lines)


@pytest.mark.parametrize("keeps_record", [True, False])
def test_an_evaluation_prompts_a_model_as_its_training_did(run_settings, tmp_path, keeps_record):
    data = {"path": run_settings["data"], "system_prompt": "be short", "template": "say {{prompt}}"}
    rollout = run_settings["rollout"] | {"stop": ["q"]}
    trained = rollwright.train(**run_settings | {"steps": 1, "data": data, "rollout": rollout})
    given = {"reward": run_settings["reward"], "out": tmp_path / "elsewhere"}
    rollwright.evaluate(model=trained.model_path, data=data, rollout=rollout, save=tmp_path / "told.jsonl", **given)
    model = trained.model_path.rename(tmp_path / "moved") if keeps_record else trained.model_path
    if not keeps_record:  # as in a run of format 1
        (model / "rollwright.json").unlink(missing_ok=True)
    rollwright.evaluate(model=model, data=data["path"], save=tmp_path / "untold.jsonl", **given)
    assert rows_of(tmp_path / "untold.jsonl") == rows_of(tmp_path / "told.jsonl")


@pytest.mark.parametrize("kl_coef", [0, 0.04])
def test_a_run_with_no_signal_says_that_the_weights_are_unchanged(run_settings, capsys, kl_coef):
    rollwright.train(**run_settings | {"steps": 3, "reward": lambda: 0, "algorithm": {"kl_coef": kl_coef}})
    shown = "".join(capsys.readouterr())
    assert "The weights are unchanged" in shown
    assert "The model is in" not in shown
    assert "dapo" not in shown


async def test_the_docs_sum_pays_for_the_format_where_the_template_opens_the_reasoning(monkeypatch):
    from dataclasses import replace

    from trl.rewards import think_format_reward

    from tests.rewards import conftest

    plain = conftest.rollout_of
    monkeypatch.setattr(conftest, "rollout_of", lambda *args: replace(plain(*args), starts_in_reasoning=True))
    assert scores(await grade({"parts": [think_format_reward]}, "so</think>4", "never closed")) == [1, 0]


def test_a_part_that_never_varies_is_reported(run_settings, caplog):
    rollwright.train(**run_settings | {"reward": [run_settings["reward"], check_answer]})
    (warning,) = [text for text in caplog.messages if "never varies" in text]
    assert "part check_answer never varies: it was 0 for all 32 rollouts" in warning


def test_standard_output_holds_only_the_data(run_settings, tmp_path, capfd):
    (tmp_path / "noisy.py").write_text(
        "print('imported')\ndef score(label):\n    print('called')\n    return 1 / (label % 2)\n"
    )
    reward = ["--reward", f"{tmp_path / 'noisy.py'}:score"]
    model = ["--model", str(run_settings["model"]["name"]), "--rollout.max-new-tokens", "2"]
    assert main(["eval", "--json", *model, "--data", str(run_settings["data"]), *reward]) == 0
    out, err = capfd.readouterr()
    assert json.loads(out)["reward/failures"] == 5
    assert "Left out 5 rollouts" in err
    (tmp_path / "said.jsonl").write_text('{"response": "a", "label": 1}\n')
    assert main(["score", str(tmp_path / "said.jsonl"), *reward]) == 0
    assert json.loads(capfd.readouterr().out)["score"] == 1


def test_proofs_in_a_maths_set_are_left_out_and_counted(run_settings, caplog):
    proof = "Assume that it is false. Then we reach a contradiction, so the claim holds."
    rows = [{"problem": f"{n}+1=?", "solution": proof if n % 4 == 0 else rf"It is $\boxed{{{n}}}$."} for n in range(8)]
    settings = with_rows(
        run_settings, rows, reward={"name": "math", "workers": 1}, eval={"data": rows, "allow_overlap": True}
    )
    result = rollwright.train(**settings | {"data": {"path": rows, "shuffle": False}})
    assert "Left out 4 of 16 rows whose labels give no answer" in caplog.text
    assert (result.evaluations[0]["prompts"], result.metrics[0]["data/skipped"]) == (6, 2)
    with pytest.raises(InputError, match="marks no final answer"):
        rollwright.evaluate(**run_settings | {"data": rows[::4], "reward": "math"})


def test_an_evaluation_reads_the_columns_that_training_read_where_the_rows_have_them(run_settings, tmp_path):
    rows = [{"task": "a", "final": 1, "prompt": "b", "answer": 2}]
    data = {"path": rows, "prompt_key": "task", "label_key": "final"}
    model = rollwright.train(**with_rows(run_settings, data)).model_path
    for given, label in ((rows, 1), ([{"prompt": "b", "answer": 3}], 3)):
        assert rollwright.evaluate(model=model, data=given, reward=lambda label: label)[0]["reward/mean"] == label


def test_repeating_the_rows_does_not_shrink_the_error_bar(run_settings):
    rows = [{"prompt": f"{n}=?", "label": n % 2} for n in range(5)]
    settings = run_settings | {"reward": lambda label: label}
    once, often = (rollwright.evaluate(**settings | {"data": rows * copies})[0] for copies in (1, 10))
    assert often["accuracy_stderr"] == pytest.approx(once["accuracy_stderr"]) == pytest.approx((0.4 * 0.6 / 4) ** 0.5)
