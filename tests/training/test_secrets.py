"""A made-up secret in every place that takes one is found in no file, page, tracker or line of output."""

import asyncio
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rollwright.commands import main
from rollwright.engines.servers.host import Host

PLUGINS = """
import itertools
calls = itertools.count()

def score(response, api_key, headers, database):
    print("calling with", api_key)
    if next(calls) % 9 == 0:
        raise ConnectionError(f"{database} refused {api_key} and {headers!r:.45}")
    return {"score": sum(map(ord, response)) % 5, "sent": headers}

async def run(prompt, policy, password):
    reply = await policy.chat(prompt.messages)
    if next(calls) % 9 == 0:
        raise PermissionError(f"wrong password {password}")
    return reply.content

def rows(hf_token, held_out=False):
    return [{"prompt": f"{n}+{held_out:d}=?", "label": n} for n in range(8)]
"""
CONFIG = """
steps = {steps}
out = "run"
[model]
name = "{model}"
[data]
path = "plugins.py:rows"
task_options = {{ hf_token = "{0}data" }}
[eval]
data = "plugins.py:rows"
[[reward.parts]]
name = "plugins.py:score"
options.api_key = "{0}reward"
options.headers = {{ Authorization = "Bearer {0}header" }}
options.database = "postgres://me:{0}login@localhost/db"
[[reward.parts]]
name = "remote"
options = {{ url = "{url}/score?key={0}query", api_key_env = "GRADER", attempts = 1 }}
[agent]
name = "plugins.py:run"
options = {{ password = "{0}agent" }}
[rollout]
prompts_per_step = 2
samples_per_prompt = 8
max_new_tokens = 4
retries = 0
oversample = 1.0
[batches]
save = true
[log]
tensorboard = true
wandb = "tests"
"""


class Echoing(BaseHTTPRequestHandler):
    """Fails now and then, and quotes the request's credentials as real servers do."""

    requests = 0

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        type(self).requests += 1
        fails = self.requests % 7 == 0
        self.send_response(401 if fails else 200)
        self.end_headers()
        self.wfile.write(f"Incorrect key: {self.headers['Authorization']} {self.path}".encode() if fails else b"1")

    def log_message(self, *args):
        pass


@pytest.fixture
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echoing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_no_secret_is_written_or_shown_and_a_new_one_resumes(tmp_path, model_folder, url, monkeypatch, capfd):
    (tmp_path / "plugins.py").write_text(PLUGINS)
    config, run = tmp_path / "config.toml", tmp_path / "run"
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(sys, "argv", ["rollwright", "--reward.options", '{"api_key": "Zq7-old-flag"}'])
    for steps, secret in ((1, "Zq7-old-"), (2, "Zq7-new-")):
        monkeypatch.setenv("GRADER", f"{secret}variable")
        config.write_text(CONFIG.format(secret, steps=steps, model=model_folder, url=url))
        assert main(["train", str(config)]) == 0
    assert main(["train", str(config), "--seed", "1"]) == 2
    assert main(["view", str(run), "--export", str(run / "page.html")]) == 0

    shown = "".join(capfd.readouterr())
    assert "Zq7" not in shown
    assert [path for path in run.rglob("*") if path.is_file() and b"Zq7" in path.read_bytes()] == []
    errors = " ".join(path.read_text() for path in run.glob("rollouts/*.jsonl"))
    assert all(text in errors for text in ("refused <secret>", "wrong password <secret>", "Incorrect key"))
    assert "calling with <secret>" in shown
    assert list(run.rglob("*.wandb"))


@pytest.mark.parametrize(
    "flags",
    [
        ["--reward.options", '{"api_key": "Zq7-0123456789",}'],
        ["--reward", "remote", "--reward.options", '{"url": "http://me:Zq7-0123456789@localhost"}'],
        ["--engine.kind", "vllm", "--engine.urls", "http://localhost/?key=Zq7-01234"],
        ["--reward.parts", '{"name": "math", "weight": {"token": "Zq7-0123"}}'],
    ],
)
def test_a_refused_setting_does_not_show_its_secret(flags, capsys):
    assert main(["train", "--model", "m", "--data", "rows.jsonl", "--reward", "math", *flags]) == 2
    assert "Zq7" not in "".join(capsys.readouterr())


async def test_a_servers_log_does_not_hold_the_keys_that_it_was_given(tmp_path):
    host, prints = Host(), "import os, sys; print(sys.argv, os.environ['ROLLWRIGHT_ENGINE_TOKEN'])"
    command = [sys.executable, "-c", prints, "--hf-token", "Zq7-option", "--port", "8000"]
    await host.spawn(command, {"ROLLWRIGHT_ENGINE_TOKEN": "Zq7-variable"}, tmp_path / "log")
    async with asyncio.timeout(60):
        while host.is_running():
            await asyncio.sleep(0.02)
    await host.kill()
    assert (tmp_path / "log").read_text() == "['-c', '--hf-token', '<secret>', '--port', '8000'] <secret>\n"


def test_engine_options_and_commands_are_stored_without_their_secrets():
    from rollwright.config import read_config
    from rollwright.config.identity import changes, identity, stored_form

    def config(secret, column="gold"):
        settings = {
            "engine": {"kind": "vllm", "options": {"hf-token": f"{secret}a", "max_model_len": 9}},
            "agent": {"command": ["agent", "--api-key", f"{secret}b", f"--password={secret}c", "--max-tokens", "5"]},
            "reward": {"name": "mine.py:score", "options": {"score_key": "total", "gold_key": column}},
        }
        return read_config({"model": "m", "data": "rows.jsonl", **settings}, {})

    stored = stored_form(config("Zq7-first-"))
    assert "Zq7" not in json.dumps(stored)
    assert (stored["engine"]["options"]["max_model_len"], stored["agent"]["command"][-1]) == (9, "5")
    assert stored["reward"]["options"]["score_key"] == "total"
    of_format_1 = identity(config("Zq7-first-"), {}) | {"agent.command": list(config("Zq7-first-").agent.command)}
    assert changes(of_format_1, identity(config("Zq7-second-"), {})) == {}
    assert list(changes(of_format_1, identity(config("Zq7-first-", "silver"), {}))) == ["reward.options"]
