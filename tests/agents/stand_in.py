"""A tiny outside agent, and a way to find the processes that it has left."""

import contextlib
import sys

import psutil

_PROGRAM = """
import json, os, socket, subprocess, sys

host, port = os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://").split(":")
messages = [{"role": "user", "content": sys.stdin.read()}]
while True:
    body = json.dumps({"messages": messages})
    head = f"POST /v1/chat/completions HTTP/1.0\\r\\nx-api-key: {os.environ['OPENAI_API_KEY']}\\r\\n"
    with socket.create_connection((host, int(port)), 60) as server:
        server.sendall(f"{head}content-length: {len(body)}\\r\\n\\r\\n{body}".encode())
        reply = json.loads(server.makefile("rb").read().partition(b"\\r\\n\\r\\n")[2])["choices"][0]["message"]
    if reply["content"] == "done":
        break
    ran = subprocess.run(reply["content"], shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    messages += [reply, {"role": "user", "content": ran.stdout.decode(errors="replace")}]
"""


def install_stand_in(folder):
    """It runs each of the model's replies in a shell and shows the output, until the reply is `done`."""
    (program := folder / "bin/agent").parent.mkdir(parents=True)
    program.write_text(f"#!{sys.executable} -IS{_PROGRAM}")
    program.chmod(0o755)
    return program


def outputs_of(rollout):
    return [each["content"] for each in rollout.episode.conversations[-1] if each["role"] == "user"][1:]


def sleepers(mark):
    """Return the living processes that are `sleep MARK`."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] if process.cmdline() == ["sleep", mark] else []
    return found
