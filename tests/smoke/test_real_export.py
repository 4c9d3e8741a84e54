"""Each kind of export, in the program that it is for, answers a bare question as the run did."""

import itertools
import json
import random
import shutil
import socket
import subprocess
import urllib.request
from contextlib import contextmanager

import peft
import pytest
import tenacity
import transformers

import rollwright
from rollwright.runtime.supervisor import ChildProcess
from tests.conftest import rows_of
from tests.smoke.test_real_model import SMOL, require

pytestmark = [pytest.mark.smoke, pytest.mark.long]
SYSTEM = 'Log each "order" as the clerk\'s note: <city>|{{ item }}|[count] \\ 100%}\nBe brief. 谢谢'
MOST_TOKENS = 12
ORDERS = list(itertools.product(range(2, 10), ["apples", "pens", "chairs", "lamps"], ["Oslo", "Lima", "Rome", "Cairo"]))
ROWS = [
    {
        "prompt": f"Please send {count} {item} to {city}.",
        **dict.fromkeys(("response", "label"), f"{city}|{item}|{count}"),
    }
    for count, item, city in random.Random(0).sample(ORDERS, 84)
]
QUESTIONS = [[{"role": "user", "content": row["prompt"]}] for row in ROWS[:20]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return rollwright.sft(
        model={"name": require(SMOL), "dtype": "float32"},
        data={"path": ROWS[20:], "system_prompt": SYSTEM},
        eval={"data": ROWS[:20]},
        reward="exact",
        lora={"rank": 8},
        optim={"lr": 1e-3},
        rollout={"prompts_per_step": 8, "max_new_tokens": MOST_TOKENS},
        steps=8,
        out=tmp_path_factory.mktemp("export") / "run",
    ).out


def agreeing(answers, run, step=8):
    own = {row["prompt"]: row["response"] for row in rows_of(run / f"rollouts/eval_rollout_{step}.jsonl")}
    return sum(own[question["content"]] == answer for (question,), answer in zip(QUESTIONS, answers, strict=True))


def assert_answers_as_trained(answers, run):
    print(f"{agreeing(answers, run)} of 20 as the run's last evaluation, {agreeing(answers, run, 0)} as its first")
    assert agreeing(answers, run) >= 19
    assert agreeing(answers, run, 0) <= 2


@pytest.mark.parametrize(
    ("format", "dtype"), [("merged", "auto"), ("merged", "bfloat16"), ("merged", "float16"), ("adapter", "auto")]
)
def test_transformers_and_peft_give_the_runs_answers(run, format, dtype, tmp_path):
    folder = rollwright.export(run, tmp_path / "out", format=format, dtype=dtype)
    loader = transformers.AutoModelForCausalLM if format == "merged" else peft.AutoPeftModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    inputs = tokenizer.apply_chat_template(QUESTIONS, add_generation_prompt=True, padding=True, return_tensors="pt")
    model = loader.from_pretrained(folder, dtype="float32")  # many CPUs only emulate 16 bits
    output = model.generate(**inputs, max_new_tokens=MOST_TOKENS)[:, inputs["input_ids"].shape[1] :]
    assert_answers_as_trained(tokenizer.batch_decode(output, skip_special_tokens=True), run)


@contextmanager
def llama_server(file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(route, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode())
        with urllib.request.urlopen(request, timeout=120) as reply:
            return json.load(reply)

    options = [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--offline",
        "--jinja",
        "--threads",
        "1",
        "--ctx-size",
        "1024",
    ]
    server = ChildProcess(["llama-server", "--model", str(file), *options], stderr=subprocess.DEVNULL)
    try:
        retrying = tenacity.Retrying(wait=tenacity.wait_fixed(0.2), stop=tenacity.stop_after_delay(60), reraise=True)
        retrying(post, "tokenize", content="a")
        yield post
    finally:
        server.kill()


@pytest.mark.skipif(
    not (shutil.which("llama-server") and shutil.which("convert_hf_to_gguf.py")),
    reason="llama.cpp's llama-server and convert_hf_to_gguf.py are not on the PATH",
)
@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float16", "q8_0"])
def test_llama_cpp_gives_the_runs_answers(run, dtype, tmp_path):
    trained = transformers.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        [{"role": "system", "content": SYSTEM}, *QUESTIONS[0]], add_generation_prompt=True, tokenize=False
    )
    with llama_server(rollwright.export(run, tmp_path / "model.gguf", format="gguf", dtype=dtype)) as post:
        assert post("apply-template", messages=QUESTIONS[0])["prompt"] == trained
        replies = [
            post("v1/chat/completions", messages=each, temperature=0, max_tokens=MOST_TOKENS) for each in QUESTIONS
        ]
    assert_answers_as_trained([reply["choices"][0]["message"]["content"] for reply in replies], run)
