"""`rollwright.train` in a real Jupyter kernel, whose event loop is running."""

import time

import pytest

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

    client.execute("rollwright.train(config, reward=reward, steps=100_000)")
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
