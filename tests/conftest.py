"""Tiers, async tests and shared fixtures.

Nothing imports torch at the top here, since xdist reads this file before it starts its workers.
"""

import asyncio
import functools
import gc
import importlib.metadata
import inspect
import json
import os
from pathlib import Path

import pytest
from hypothesis import settings

from rollwright.core import redaction

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
# So `model.dtype = "auto"` is float32 on every CPU, also in the processes that tests start.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make millions of objects that stay for good, so the garbage collector is told to pass them over."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_xdist_auto_num_workers():
    """One more than there are cores, since a test of a deadline or of a child process mostly waits."""
    return len(os.sched_getaffinity(0)) + 1 if hasattr(os, "sched_getaffinity") else os.cpu_count() + 1


@pytest.fixture(scope="session", autouse=True)
def skip_housekeeping():
    """Spare each tiny run what no test can see: flushes to disk, trims of the heap, reading versions again, and
    the text of each model's config for a line that transformers does not log.

    The runs that tests start as processes do it all.
    """
    from transformers import PreTrainedConfig

    from rollwright.models import host_memory

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # which still refuses a closed file
        patch.setattr(host_memory, "_trim_heap", lambda: None)
        patch.setattr(importlib.metadata, "version", functools.cache(importlib.metadata.version))
        patch.setattr(PreTrainedConfig, "__repr__", object.__repr__)
        yield


@pytest.fixture(autouse=True)
def forget_secrets():
    """Or a test's password, such as "secret", would be taken out of what later tests expect."""
    redaction._known.clear()


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True


@pytest.fixture
def device():
    from rollwright.models.config import ModelConfig
    from rollwright.models.device import Device

    device = Device(ModelConfig(name="tiny", device="cpu"))
    yield device
    device.close()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests import tiny

    return tiny.save_model(tmp_path_factory.mktemp("tiny-llama"), tiny.make_model(spread=0.1))


def letters(response):
    return {"score": sum(letter in "aeiou" for letter in response) / 4}


def small_run(folder, model_folder):
    """A small whole run, as keyword arguments of `rollwright.train`."""
    rows = [{"prompt": f"{a}+{b}=?", "label": a + b} for a in range(5) for b in range(2)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "out": folder / "run",
        "steps": 2,
        "model": {"name": model_folder, "device": "cpu"},
        "data": folder / "rows.jsonl",
        "reward": letters,
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 4, "max_new_tokens": 6},
        "optim": {"lr": 1e-3},
    }


@pytest.fixture
def run_settings(tmp_path, model_folder):
    return small_run(tmp_path, model_folder)


@pytest.fixture
def real_data():
    def path(name):
        if not (folder := os.environ.get("ROLLWRIGHT_TEST_DATA")) or not (Path(folder) / name).exists():
            pytest.skip(f"ROLLWRIGHT_TEST_DATA is not set to a folder with {name}")
        return Path(folder) / name

    return path


@pytest.fixture
def gsm8k_folder(real_data):
    return real_data("gsm8k")


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A saved tiny model of a family."""
    from tests import tiny

    return functools.cache(lambda family: tiny.save_model(tmp_path_factory.mktemp(family), tiny.make_model(family)))


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def trained_segments(monkeypatch):
    """Filled with what reaches the learner."""
    from rollwright.algorithms.batch import BatchMaker
    from tests import tiny

    seen, make = [], BatchMaker.__call__

    def spy(*args):
        batch = make(*args)
        seen.extend(example.segment for group in tiny.examples_of(batch) for example in group)
        return batch

    monkeypatch.setattr(BatchMaker, "__call__", spy)
    return seen
