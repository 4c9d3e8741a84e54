"""Rollwright in a real Jupyter kernel, whose event loop is running."""

import json
import sys
import time
from pathlib import Path

import pytest

from tests import tiny
from tests.agents import rig

NOTEBOOK = Path(__file__).parents[2] / "notebooks/orders.ipynb"

jupyter_client = pytest.importorskip("jupyter_client")
pytest.importorskip("ipykernel")


@pytest.fixture
def kernel(tmp_path):
    manager, client = jupyter_client.manager.start_new_kernel(cwd=str(tmp_path))
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def execute(client, code):
    printed = []
    reply = client.execute_interactive(
        code, timeout=300, output_hook=lambda message: printed.append(message["content"].get("text", ""))
    )
    assert reply["content"]["status"] == "ok", reply["content"]
    return "".join(printed)


def test_a_notebook_trains_is_interrupted_and_resumes(kernel, model_folder, tmp_path):
    manager, client = kernel
    cell = f"""
import asyncio, rollwright
asyncio.get_running_loop()
seen = []
async def reward(response):
    seen.append(response)
    return response.count("a")
config = dict(model={model_folder!r}, data=["hi", "ho"], out="run", rollout=dict(max_new_tokens=4))
result = rollwright.train(config, reward=reward, steps=2)
print(len(seen), len(result.metrics), result.model_path.is_dir())
"""
    printed = execute(client, cell)
    assert "step 2/2" in printed
    assert printed.endswith("128 2 True\n")

    # By default a kernel aborts the cells that arrive just after an error.
    client.execute("rollwright.train(config, reward=reward, steps=100_000)", stop_on_error=False)
    deadline = time.monotonic() + 120
    while not (tmp_path / "run/rollouts/train_rollout_4.jsonl").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    manager.interrupt_kernel()
    assert client.get_shell_msg(timeout=120)["content"]["ename"] == "KeyboardInterrupt"
    cell = """
steps = len(open("run/metrics.jsonl").readlines()) + 1
assert len(rollwright.train(config, reward=reward, steps=steps).metrics) == steps
"""
    assert "resuming after step" in execute(client, cell)


@pytest.mark.smoke
def test_the_notebook_runs_on_a_tiny_model(kernel, tmp_path):
    tokenizer = rig.byte_tokenizer((rig.TEMPLATES / "qwen3.jinja").read_text())
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = tiny.save_model(tmp_path / "tiny", tiny.make_model("qwen3", max_position_embeddings=512, **ids), tokenizer)
    instead = {
        "install": f"import os; os.environ['PATH'] = {str(Path(sys.executable).parent)!r} + ':' + os.environ['PATH']",
        "parameters": f"MODEL, EPOCHS, STEPS, HELD_OUT, MIN_SCORE = {model!r}, 1, 2, 4, 0",
    }
    for cell in json.loads(NOTEBOOK.read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            code = instead.get("".join(cell["metadata"].get("tags", ()))) or "".join(cell["source"])
            printed = execute(kernel[1], code)
            assert "!" not in code or execute(kernel[1], "print(_exit_code)") == "0\n", printed
    assert "rollwright sft" in execute(kernel[1], "print(advice)")
    made = "page.html", "right.jsonl", "tickets/README.md", "tickets/model.safetensors", "run/best/adapter_config.json"
    assert all((tmp_path / "orders" / name).stat().st_size for name in made)
