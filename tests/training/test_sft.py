"""Supervised training: its loss against transformers' own, the rows that it reads, and whole runs."""

import json

import pyarrow
import pytest
import torch
import transformers
from PIL import Image
from pyarrow import parquet

import rollwright
from rollwright import InputError
from rollwright.commands import main
from rollwright.config import read_config
from rollwright.data.config import Reading
from rollwright.data.prompts import load_prompts
from rollwright.inputs.reading import read_inputs
from rollwright.learner.optimizer import Optimizer
from tests import tiny
from tests.agents import rig
from tests.conftest import letters, rows_of

ROWS = [{"prompt": f"{a}+{b}=?", "response": f"it is {a + b}"} for a in range(5) for b in range(2)]
AFTER_AN_EXAMPLE = "u:p<end>a:q<end>u:x<end>a:Y<END>"
SHAREGPT_WITH_AN_EXAMPLE = [
    *({"from": "human", "value": "p"}, {"from": "gpt", "value": "q", "weight": 0}),
    *({"from": "human", "value": "x"}, {"from": "gpt", "value": "y"}),
]
ADD = transformers.utils.get_json_schema(rig.add)
del ADD["function"]["return"]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.fixture
def settings(tmp_path, model_folder):
    return {"out": tmp_path / "run", "model": model_folder, "data": ROWS, "steps": 1, "rollout.prompts_per_step": 4}


@pytest.fixture
def gradient(monkeypatch):
    """Filled with the gradient of the first update."""
    found, step = {}, Optimizer.step

    def spy(optimizer, rate):
        found.update({name: each.grad.clone() for name, each in optimizer.masters.items() if each.grad is not None})
        return step(optimizer, rate)

    monkeypatch.setattr(Optimizer, "step", spy)
    return found


def assert_same_as_plain(result, gradient, model, examples):
    """Each example is the arguments of a forward pass, labels included."""
    tokens = sum(int((each["labels"][0, 1:] != -100).sum()) for each in examples)
    loss = sum(model(**each, num_items_in_batch=tokens).loss for each in examples)
    loss.backward()
    assert result.metrics[0]["tokens/trained"] == tokens
    assert result.metrics[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    plain = {name: weight.grad for name, weight in model.named_parameters() if name in gradient}
    assert len(plain) == len(gradient) > 10
    error = torch.cat([(gradient[name] - each).flatten() for name, each in plain.items()]).norm()
    assert error < 1e-5 * torch.cat([each.flatten() for each in plain.values()]).norm()


def labelled(ids, opening, end):
    """Label what follows each `opening`, up to and with the next `end`."""
    labels, is_inside = [], False
    for at, token in enumerate(ids):
        labels.append(token if is_inside else -100)
        is_inside = token != end and (is_inside or ids[: at + 1][-len(opening) :] == opening)
    return {"input_ids": torch.tensor([ids]), "labels": torch.tensor([labels])}


def test_loss_and_gradient_are_transformers_own_for_several_turns_and_tool_calls(tmp_path, gradient):
    tokenizer = rig.byte_tokenizer((rig.TEMPLATES / "qwen2_5.jinja").read_text(), ("<|im_end|>", "<|im_start|>"))
    end = tokenizer.eos_token_id
    model = tiny.make_model(
        "qwen3", spread=0.1, vocab_size=len(tokenizer), eos_token_id=end, max_position_embeddings=2048
    )
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    with_call = [user("2 + 3?"), assistant("", tool_calls=[call]), {"role": "tool", "content": "5"}, assistant("5.")]
    rows = [
        {
            "messages": [
                user("Hi"),
                assistant("Hello"),
                user("A word?"),
                assistant("ab"),
                user("More?"),
                assistant("No"),
            ]
        },
        {"messages": [*with_call, user("Thanks"), assistant("Gladly")], "tools": [ADD]},
        {"messages": [{"role": "system", "content": "Be brief."}, user("Why?"), assistant("Because.")]},
    ]
    folder = tiny.save_model(tmp_path / "model", model, tokenizer)
    result = rollwright.sft(model=folder, data=rows, out=tmp_path / "run", rollout={"prompts_per_step": 3})

    opening = tokenizer.encode("<|im_start|>assistant\n")
    whole = [tokenizer.apply_chat_template(row["messages"], row.get("tools"), return_dict=False) for row in rows]
    assert_same_as_plain(result, gradient, model, [labelled(ids, opening, end) for ids in whole])


@pytest.mark.parametrize("turns", [1, 2])
def test_loss_and_gradient_are_transformers_own_with_an_image(tmp_path, gradient, turns):
    model = tiny.make_model("idefics3", spread=0.1)
    folder = tiny.save_model(tmp_path / "model", model)
    (tmp_path / "a.png").write_bytes(tiny.picture(0))
    said = ["what?", "a cat", "sure?", "yes"][: 2 * turns]
    messages = [(assistant if at % 2 else user)([{"type": "text", "text": text}]) for at, text in enumerate(said)]
    messages[0]["content"].insert(0, {"type": "image"})
    data = [{"messages": messages, "images": [str(tmp_path / "a.png")]}]
    result = rollwright.sft(model=folder, data=data, out=tmp_path / "run", rollout={"prompts_per_step": 1})

    processor = transformers.AutoProcessor.from_pretrained(folder)
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False)
    inputs = processor(
        text=[text], images=[[Image.open(tmp_path / "a.png")]], add_special_tokens=False, return_tensors="pt"
    )
    opening = [tiny.END, *processor.tokenizer.encode("a:", add_special_tokens=False)]
    example = dict(inputs) | labelled(inputs["input_ids"][0].tolist(), opening, tiny.END)
    assert_same_as_plain(result, gradient, model, [example])


def taught(segments):
    """Spell each segment with its trained tokens in capitals."""
    spelled = [
        [tiny.WORDS[t].upper() if m else tiny.WORDS[t] for t, m in zip(s.ids, s.mask, strict=True)] for s in segments
    ]
    return sorted(map("".join, spelled))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "x", "response": "y"}, "u:x<end>a:Y<END>"),
        ({"prompt": "x", "completion": "y<end>"}, "u:x<end>a:Y<END>"),
        ({"question": "x", "answer": 42}, "u:x<end>a:42<END>"),
        ({"problem": "x", "solution": "so y", "answer": "y"}, "u:x<end>a:SO Y<END>"),
        ({"instruction": "x", "input": "z", "output": "y"}, "u:x\n\nz<end>a:Y<END>"),
        ({"instruction": "x", "context": "z", "response": "y"}, "u:x\n\nz<end>a:Y<END>"),
        ({"instruction": "x", "output": "y", "history": [["p", "q"]]}, "u:p<end>a:Q<END>u:x<end>a:Y<END>"),
        ({"conversations": [{"from": "human", "value": "x"}, {"from": "gpt", "value": "y"}]}, "u:x<end>a:Y<END>"),
        ({"messages": [user("x"), assistant("so y")], "answer": "y"}, "u:x<end>a:SO Y<END>"),
        ({"messages": [user("x"), assistant("y"), user("z")]}, "u:x<end>a:Y<END>"),
        ({"messages": [user("p"), assistant("q", weight=0), user("x"), assistant("y")]}, AFTER_AN_EXAMPLE),
        ({"prompt": [user("p"), assistant("q"), user("x")], "completion": [assistant("y")]}, AFTER_AN_EXAMPLE),
        ({"prompt": [user("x"), assistant("so ")], "response": "y"}, "u:x<end>a:so Y<END>"),
        ({"prompt": "x", "messages": [user("x"), assistant("so y")], "answer": "y"}, "u:x<end>a:SO Y<END>"),
        ({"prompt": "x", "response": "y", "system": "z"}, "s:z<end>u:x<end>a:Y<END>"),
        ({"messages": [user("x"), assistant("y"), assistant("z")]}, "u:x<end>a:Y\n\nZ<END>"),
        ({"conversations": SHAREGPT_WITH_AN_EXAMPLE}, AFTER_AN_EXAMPLE),
        ({"prompt": "u:x<end>a:", "response": "y"}, "u:x<end>a:Y<END>"),
    ],
)
def test_the_layouts_of_public_data_sets_teach_the_assistants_tokens(settings, trained_segments, row, expected):
    rollwright.sft(**settings | {"data": [row], "rollout.prompts_per_step": 1})
    assert taught(trained_segments) == ["<s>" + expected]


def test_the_prompts_are_in_the_tokens_of_the_rl_run_that_has_the_same_config(run_settings, trained_segments, tmp_path):
    data = {"path": ROWS[:4], "system_prompt": "be good", "template": "sum {{prompt}}"}
    config = run_settings | {"data": data, "steps": 1, "algorithm": {"preset": "dapo", "kl_coef": 0.1}}
    config["rollout"] |= {"oversample": 1.0, "temperature": 0.7, "filter": "none"}
    rollwright.sft(config, out=tmp_path / "sft")
    contexts = {tuple(each.ids[~each.mask]) for each in trained_segments}
    trained_segments.clear()
    rollwright.train(config, rollout={"oversample": 0})
    assert contexts == {tuple(each.ids[~each.mask]) for each in trained_segments}
    assert len(contexts) == 4


def test_a_raw_prompt_is_followed_by_its_response_and_the_end_of_text(settings, trained_segments):
    rollwright.sft(**settings | {"data": {"path": [{"prompt": "x=", "response": " y"}], "raw": True}})
    assert set(taught(trained_segments)) == {"<s>x= Y</S>"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "x"}], "data:1 has no response to learn from.*data.response_key"),
        ([{"prompt": "x", "completion": "y", "label": False}], "data:1 has a false label"),
        ([{"messages": [user("x"), {"role": "gpt", "content": "y"}]}], "data:1 has a message with the role 'gpt'"),
        ([{"text": "x y"}], "data:1 has no response"),
        ([{"prompt": "x", "response": "y", "output": "z"}], "has both 'response' and 'output'"),
        ([ROWS[0], {"prompt": "x"}], "data:2 has no column 'response'"),
        ([{"prompt": "x", "response": " "}], "data:1 has an empty response"),
        ([{"messages": [assistant("y")]}], "no question before"),
        ([{"prompt": "x", "response": "y<end>z"}], "data:1: The response holds '<end>'"),
        ([{"prompt": "x", "response": "y" * 5000}], "The row at data:1 has 5,0.. tokens, and does not fit"),
    ],
)
def test_a_row_that_cannot_be_taught_is_named(settings, rows, message):
    with pytest.raises(InputError, match=message):
        rollwright.sft(**settings | {"data": rows})
    assert not settings["out"].exists()


def test_a_few_empty_or_long_rows_are_left_out_and_counted(settings, caplog, trained_segments):
    rows = [*ROWS, {"prompt": "x", "response": None}, {"prompt": "x", "response": "y" * 50}]
    data = {"path": rows, "max_prompt_tokens": 40, "shuffle": False}
    result = rollwright.sft(**settings | {"data": data, "rollout.prompts_per_step": 11})
    assert "Left out 1 of 12 rows whose responses are empty" in caplog.text
    assert "Left out 1 of 12 rows for having more than 40 tokens" in caplog.text
    assert len(set(taught(trained_segments))) == 10
    assert result.metrics[0]["data/skipped"] == 1


def test_a_run_lowers_the_held_out_loss_and_a_resume_gives_the_same_weights(settings, tmp_path, capsys):
    settings |= {"steps": 6, "optim": {"lr": 1e-2, "schedule": "constant"}, "eval": {"holdout": 0.2, "every": 3}}
    whole = rollwright.sft(**settings)
    losses = [row["loss"] for row in whole.evaluations]
    assert losses[2] < losses[1] < losses[0]
    assert f"Held-out loss {losses[0]:.4f} -> {losses[2]:.4f} (step 0 -> 6)" in capsys.readouterr().out
    assert [row["groups/trained"] for row in whole.metrics] == [4, 8, 12, 16, 20, 24]
    assert not any(name.startswith(("reward", "mismatch", "accuracy")) for name in whole.metrics[0])
    first = rows_of(whole.out / "rollouts/train_rollout_1.jsonl")[0]
    assert (first["reward"], first["logprobs"], first["response"][:6]) == (None, None, "it is ")

    rollwright.sft(**settings | {"out": tmp_path / "parts", "steps": 2})
    resumed = rollwright.sft(**settings | {"out": tmp_path / "parts"})
    assert [row["loss"] for row in resumed.metrics] == [row["loss"] for row in whole.metrics]
    assert (resumed.model_path / "model.safetensors").read_bytes() == (
        whole.model_path / "model.safetensors"
    ).read_bytes()


def test_the_held_out_loss_is_the_plain_models(settings, model_folder):
    result = rollwright.sft(**settings | {"eval.data": [{"prompt": "x", "response": "yes"}]})
    ids = tiny.make_tokenizer().encode("u:x<end>a:yes<end>")
    plain = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    expected = plain(torch.tensor([ids]), labels=torch.tensor([[-100] * (len(ids) - 4) + ids[-4:]])).loss
    assert result.evaluations[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_with_a_reward_the_held_out_rows_are_answered_and_scored(settings):
    rows = [{"prompt": f"say {n}", "response": "aaaa", "label": "aaaa"} for n in range(20)]
    settings |= {"data": rows, "steps": 12, "optim.lr": 2e-2, "eval": {"holdout": 0.2, "every": 0}}
    result = rollwright.sft(**settings, reward="exact", rollout={"max_new_tokens": 8})
    assert [(row["step"], row["accuracy"]) for row in result.evaluations] == [(0, 0), (12, 1)]


def test_the_command_and_check_show_what_is_learned(tmp_path, model_folder, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    flags = ["--model", model_folder, "--data", "rows.jsonl"]
    assert main(["check", *flags, "--algorithm.preset", "sft"]) == 0
    checked = capsys.readouterr().out
    assert "The longest update" in checked
    assert main(["sft", *flags]) == 0
    for printed in (checked, capsys.readouterr().out):
        assert "<s>u:0+0=?<end>a:[[it is 0<end>]]" in printed
    (run,) = (tmp_path / "runs").iterdir()
    assert run.name.endswith("-rows-sft")
    with pytest.raises(InputError, match="holds a run of the other kind"):
        rollwright.train(model=model_folder, data="rows.jsonl", reward=letters, out=run, accept_changes=True)


def trajectory(question, result):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": result}}}
    turns = [user(question), assistant("", tool_calls=[call]), {"role": "tool", "content": result}, assistant(result)]
    return {"messages": turns, "label": result}


def test_the_trajectories_of_one_question_fall_on_one_side_and_an_agent_is_scored_from_their_start(tmp_path):
    tokenizer = rig.byte_tokenizer((rig.TEMPLATES / "qwen2_5.jinja").read_text())
    model = tiny.make_model(
        vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, max_position_embeddings=2048
    )
    rows = [trajectory(f"q{n}", result) for n in range(10) for result in "56"]
    settings = {"model": tiny.save_model(tmp_path / "model", model, tokenizer), "data": rows, "eval.holdout": 0.2}
    for more in ({}, {"reward": "exact", "agent.tools": [rig.add]}):
        inputs = read_inputs(read_config(settings | more, {"algorithm.preset": "sft"}))
        trained, held = ({each.content[0]["content"] for each in sets[0]} for sets in (inputs.train, inputs.held_out))
        assert (len(trained), len(held), trained & held) == (8, 2, set())
    assert {len(each.content) for each in inputs.held_out[0]} == {1}


def test_a_run_is_not_scored_on_what_its_warm_start_was_taught(settings, run_settings, tmp_path, caplog):
    warm = rollwright.sft(**settings | {"data": ROWS[:7], "out": tmp_path / "warm"}).out
    run_settings |= {"model": warm, "steps": 1}
    for name, held_out in {"holdout": {"holdout": 0.3}, "data": {"data": ROWS[5:]}}.items():
        out = rollwright.train(**run_settings | {"out": tmp_path / name}, eval=held_out).out
        scored = [row["prompt"] for row in rows_of(out / "rollouts/eval_rollout_0.jsonl")]
        assert scored == [row["prompt"] for row in ROWS[7:]]
    assert "Left out 2 of the 5 held-out rows" in caplog.text
    assert rollwright.evaluate(**run_settings, eval={"holdout": 0.3})[0]["prompts"] == 3
    with pytest.raises(InputError, match="The warm start has learned every prompt"):
        rollwright.train(**run_settings, eval={"data": ROWS[:2]})


def responses_in(source):
    return [each.response for each in load_prompts(Reading(path=source), supervised=True)]


def test_parquet_does_not_lend_one_row_the_keys_of_another(tmp_path):
    calls = [{"function": {"name": "f", "arguments": each}} for each in ({"city": "Rome"}, {"a": 1})]
    rows = [{"messages": [user("x") | {"tool_calls": None}, assistant("", tool_calls=[call])]} for call in calls]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "calls.parquet")
    assert [each["tool_calls"] for each in responses_in(tmp_path / "calls.parquet")] == [[call] for call in calls]

    rows = [{"prompt": "x", "response": each} for each in ({"role": "admin"}, {"a": None})]
    assert [each["content"] for each in responses_in(rows)] == ['{"role": "admin"}', '{"a": null}']
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "objects.parquet")
    with pytest.raises(InputError, match="may stand for a missing key"):
        responses_in(tmp_path / "objects.parquet")


def test_a_choice_is_taught_by_its_letter():
    mmlu = {"question": "q", "choices": ["x", "y", "z"], "answer": 1}
    arc = {"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"}
    assert [responses_in([row])[0]["content"] for row in (mmlu, arc)] == ["B", "B"]


def test_the_best_model_is_chosen_anew_once_its_held_out_rows_are_corrected(settings):
    settings |= {"steps": 4, "optim": {"lr": 1e-2, "schedule": "constant"}, "eval": {"holdout": 0.2}}
    rollwright.sft(**settings)
    corrected = [row | {"response": "z" * 9} for row in ROWS]
    result = rollwright.sft(**settings | {"data": corrected, "steps": 5}, accept_changes=True)
    assert json.loads((result.best_path / "rollwright.json").read_text())["step"] == 5
