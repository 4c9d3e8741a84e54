"""Compare the memory plan with the peak of a step, for the shapes of real models. See docs/gpu.md.

It downloads nothing. Without --device cuda the step runs on fake tensors, under PyTorch's memory tracker.
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import logging
import math
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.distributed._tools.mem_tracker import MemTracker
from torch.overrides import TorchFunctionMode

from rollwright.config import Config, read_config
from rollwright.core.prompts import Prompt
from rollwright.core.protocols import Progress
from rollwright.core.requests import Generation, Request, Sampling
from rollwright.core.types import Batch, Group, Rollout, Segment
from rollwright.engines.builtin import core, decoding
from rollwright.engines.builtin.engine import BuiltinEngine, MemoryBudget
from rollwright.engines.builtin.scheduler import Scheduler
from rollwright.learner.building import single_learner
from rollwright.learner.config import LearnerSettings
from rollwright.learner.stats import StepStats
from rollwright.memory.advice import describe_remedy
from rollwright.memory.estimate import Workload
from rollwright.memory.plan import MemoryPlan, plan_memory
from rollwright.memory.remedies import remedies
from rollwright.memory.target import Target
from rollwright.models import blockwise, logprobs
from rollwright.models.attention import IMPLEMENTATION, VarlenAttention
from rollwright.models.config import ModelConfig
from rollwright.models.device import Device
from rollwright.models.fast_path import wrap_model
from rollwright.models.kernels.four_bit import BLOCK, QuantFormat, Weight4bit
from rollwright.models.language_model import KeyValueShape, LanguageModel, PackedModel
from rollwright.models.loading import load_skeleton
from rollwright.models.packing import Context
from rollwright.models.parts import decoder_of
from rollwright.models.quantization import stored_bytes
from rollwright.models.recurrence import RememberingRecurrence, intercept_mixers
from rollwright.models.routing import intercept_routers


def _sizes(layers: int, width: int, mlp: int, heads: int, key_heads: int, head_dim: int, words: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_dim,
        "vocab_size": words,
        "max_position_embeddings": 32_768,
    }


_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
MODELS = {
    "Qwen3-1.7B": ("qwen3", _sizes(28, 2048, 6144, 16, 8, 128, 151_936) | {"tie_word_embeddings": True}),
    "Qwen3-8B": ("qwen3", _sizes(36, 4096, 12_288, 32, 8, 128, 151_936)),
    "Llama-3.1-8B": ("llama", _sizes(32, 4096, 14_336, 32, 8, 128, 128_256)),
    "Gemma-3-4B": (
        "gemma3",
        {
            "text_config": _sizes(34, 2560, 10_240, 8, 4, 256, 262_208) | {"sliding_window": 1024},
            "vision_config": _SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
        },
    ),
}
METHODS = {"all": {}, "LoRA": {"lora.rank": 16}, "QLoRA": {"model.quantize": "nf4"}}
PROMPT_TOKENS, ANSWER_TOKENS = 256, 2048


@dataclass(frozen=True)
class Peaks:
    """The most bytes that tensors held."""

    learning: int
    sampling: int


def write_config(name: str, folder: Path, dtype: str = "bfloat16") -> Path:
    family, sizes = MODELS[name]
    transformers.AutoConfig.for_model(family, **sizes, dtype=dtype).save_pretrained(folder / name)
    return folder / name


def plan_for(model: Path, gigabytes: float, settings: dict[str, Any]) -> MemoryPlan:
    dtype = str(transformers.AutoConfig.from_pretrained(model).dtype).removeprefix("torch.")
    given = {"model": {"name": str(model), "device": "cuda", "dtype": dtype, "memory_gb": gigabytes}}
    usual = {"data": ["a"], "reward": "exact", "rollout.max_new_tokens": ANSWER_TOKENS}
    config = read_config(given, usual | settings)
    return plan_memory(config, Workload(PROMPT_TOKENS), Target.elsewhere(config.model))


def planned(plan: MemoryPlan) -> Peaks:
    """Leave out the plan's allowances for the CUDA context, fragmentation and graphs, which are no live tensors."""
    return Peaks(*(need.total - need.items["runtime"] - need.items.get("graphs", 0) for need in plan.on_device()))


def skeleton_of(plan: MemoryPlan) -> Any:
    return load_skeleton(plan.estimate.config.model, plan.estimate.config.lora)


def materialized(model: Any, config: Config, device: torch.device) -> Any:
    """Give a skeleton random values, weight by weight, so that one in 4 bits never exists in 16."""
    in_4_bits = [model.get_submodule(name.removesuffix(".weight")) for name in stored_bytes(model, config.model)]
    for layer in in_4_bits:
        entries, packing = layer.weight.numel(), QuantFormat(tuple(layer.weight.shape), layer.weight.dtype)
        packed = torch.randint(256, (entries // 2, 1), dtype=torch.uint8, device=device)
        scales = torch.full((entries // BLOCK,), 0.04, device=device)
        layer.weight = torch.nn.Parameter(Weight4bit(packed, scales, packing), False)
    made: dict[int, torch.nn.Parameter] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if not isinstance(weight, Weight4bit) and id(weight) not in made:
                values = torch.empty(weight.shape, dtype=weight.dtype, device=device)
                values = values.normal_(0, 0.02) if weight.ndim > 1 else values.fill_(0.5)
                made[id(weight)] = torch.nn.Parameter(values, weight.requires_grad)
            module._parameters[name] = made.get(id(weight), weight)
        for name, buffer in module.named_buffers(recurse=False):  # rotary frequencies and the like
            module._buffers[name] = torch.ones(buffer.shape, dtype=buffer.dtype, device=device)
    return model.eval()


def full_batch(plan: MemoryPlan) -> Batch:
    """Make two micro-batches that are as full as the plan allows, so that the second meets the first's gradient."""
    prompt, limit = plan.estimate.prompt_tokens, plan.estimate.response_tokens()
    room = max(plan.micro_batch_tokens - prompt, limit)
    count = math.ceil(room / limit)
    length, rng = room // count - (count > 1) * prompt // 32, np.random.default_rng(0)
    groups = []
    for index in range(2):
        context = Segment.of_context(rng.integers(1000, size=prompt, dtype=np.int32))
        answers = [
            Generation(rng.integers(1000, size=length), [-12.0] * length, [0] * length, "length") for _ in range(count)
        ]
        rollouts = tuple(Rollout("r", (context.extended(each),), "", "length") for each in answers)
        groups.append(Group(index, Prompt("row", ""), rollouts))
    return Batch(1, groups, [[1.0] * count] * 2)


def all_decode(queue: Scheduler) -> bool:
    if queue.waiting or not 0 < len(queue.batch) == len(queue.running):
        return False
    return bool(queue.batch.lengths[-1] > queue.batch.jobs[-1].length)


async def sample_at_the_peak(engine: BuiltinEngine, plan: MemoryPlan) -> None:
    """Grow the cache at once to all that the rollouts may take, and stop when all have begun to decode.

    Where the cache cannot hold them all at their full length, the last few are read as after a preemption.
    """
    rollout, rng, limit = plan.estimate.config.rollout, np.random.default_rng(1), plan.estimate.response_tokens()
    prompts = rng.integers(1000, size=(rollout.prompts_per_step, plan.estimate.prompt_tokens), dtype=np.int32)
    requests = [Request("r", ids, Sampling(limit), 0) for ids in prompts for _ in range(rollout.samples_per_prompt)]
    if plan.running < plan.estimate.in_flight:
        answers = (Generation(rng.integers(1000, size=limit - 16), (), (), "abort") for _ in range(3))
        requests[-3:] = map(Request.after, requests[-3:], answers)
    with mock.patch.object(core, "TOKENS_AHEAD", limit):
        results = asyncio.gather(*map(engine.generate, requests))
        while not results.done() and not all_decode(engine._core.scheduler):
            await asyncio.sleep(0)
        await engine.pause()
    await results


async def run_step(
    plan: MemoryPlan, skeleton: Any, device: Device, wrap: Callable[[Any], LanguageModel], peak: Callable[[], int]
) -> Peaks:
    """Learn twice, since the optimizer has no state in the first update, and then sample. `peak` resets itself."""
    config, rollout = plan.applied(), plan.estimate.config.rollout
    sections = config.algorithm, config.correction, config.optim, config.learner
    settings = LearnerSettings(*sections, 1.0, 2, math.inf, rollout.max_new_tokens)
    policy = await device.prepare(lambda: wrap(materialized(skeleton, config, device.torch)))
    learner = await device.prepare(lambda: single_learner(settings, policy, device, Progress()))
    short = Segment.of_context(np.arange(8, dtype=np.int32)).extended(Generation([1], [-12.0], [0], "length"))
    await learner.update(Batch(1, [Group(0, Prompt("row", ""), (Rollout("r", (short,), "", "length"),))], [[1.0]]))
    await learner.update(full_batch(plan))
    await learner.sleep()
    learning = peak()

    await sample_at_the_peak(
        BuiltinEngine(config.engine, policy, device, str, Progress(), MemoryBudget(plan.merges)), plan
    )
    return Peaks(learning, peak())


def on_cuda(plan: MemoryPlan) -> Peaks:
    def peak() -> int:
        most = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return most

    gc.collect()
    torch.cuda.empty_cache()
    peak()
    with contextlib.closing(Device(plan.estimate.config.model)) as device:
        return asyncio.run(run_step(plan, skeleton_of(plan), device, wrap_model, peak))


class Answers(TorchFunctionMode):
    """A fake tensor has no values, so whatever the host reads of one is 0, and every test of one holds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in ("__bool__", "__float__", "__int__", "item", "tolist", "numpy") and is_fake(args[0]):
            zeros = np.zeros(args[0].shape, np.float32 if args[0].is_floating_point() else np.int32)
            return name == "__bool__" or (zeros if name == "numpy" else getattr(zeros, name)())
        if func is torch.tensor and (device := kwargs.pop("device", None)):  # or on `meta` it would not be fake
            return func(*args, **kwargs).to(device)
        return func(*args, **kwargs)


class Tracker(MemTracker):
    """Its hooks sort memory by module, which takes time and allows only one forward pass. The total needs none."""

    def _pre_fw_hook(self, *_: Any) -> None:
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook

    def take_peak(self) -> int:
        peak = self.get_tracker_snapshot("peak")[torch.device("meta")]["Total"]
        self._peak_mem.clear()
        return peak


class FakeDevice(Device):
    """It works on the caller's thread, since PyTorch's modes hold for one thread.

    A build without CUDA cannot index a fake tensor that is on a GPU, so these say that they are on `meta`.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(ModelConfig(name="fake", device="cpu"))
        self.torch, self.dtype = torch.device("meta"), dtype

    def _submit(self, job: Callable[[], Any]) -> Any:
        future = asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().call_soon(future.set_result, job())
        return future


@torch.no_grad()
def with_flash_attention(model: Any) -> PackedModel:
    """Return what `wrap_model` does on a GPU. Its comparison needs values, so this goes without."""
    decoder, layers = decoder_of(model), []
    decoder.set_attn_implementation(IMPLEMENTATION)
    policy = PackedModel(model, VarlenAttention, intercept_mixers(decoder), intercept_routers(decoder))
    tokens, inputs = policy.lay_out([Context(np.arange(4, dtype=np.int32))])

    def note_shapes(query: Tensor, key: Tensor, value: Tensor, scoring: Any) -> Tensor:
        layers.append(KeyValueShape(key.shape[1], key.shape[2], value.shape[2], query.shape[1]))
        return query

    policy.hidden(inputs, note_shapes, recur := RememberingRecurrence(tokens, model.device))
    return replace(policy, layers=layers, states=recur.states[0])


def on_fake_tensors(plan: MemoryPlan) -> Peaks:
    skeleton = skeleton_of(plan)
    with (
        mock.patch.dict(logprobs.CHUNK_BYTES, cpu=logprobs.CHUNK_BYTES["cuda"]),
        mock.patch.dict(logprobs.KEPT_CHUNKS, cpu=logprobs.KEPT_CHUNKS["cuda"]),
        mock.patch.dict(blockwise.BLOCK_BYTES, cpu=blockwise.BLOCK_BYTES["cuda"]),
        mock.patch.object(decoding, "paged_kernel", return_value=lambda *_: lambda query, *_, **__: query.clone()),
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
        mock.patch.object(StepStats, "mismatch", return_value=None),
        FakeTensorMode(allow_non_fake_inputs=True),
        Answers(),
        Tracker() as tracker,
    ):
        step = run_step(plan, skeleton, FakeDevice(skeleton.dtype), with_flash_attention, tracker.take_peak)
        return asyncio.run(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("fake", "cuda"), default="fake")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--gb", nargs="+", type=float, default=[16, 24, 80])
    args = parser.parse_args()
    logging.basicConfig()
    warnings.filterwarnings("ignore", "The module hierarchy")
    print(
        "| Model | Trains | GB | Micro-batch | Rollouts at once | Plan | Learning: plan, peak | Sampling: plan, peak |"
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, method, gigabytes in itertools.product(args.models, args.methods, args.gb):
            plan = plan_for(write_config(name, Path(folder)), gigabytes, METHODS[method])
            row = f"| {name} | {method} | {gigabytes:g} |"
            if not plan.fits:
                print(
                    row,
                    f"refused: {plan.peak / 1e9:.1f} GB;",
                    "; ".join(map(describe_remedy, remedies(plan))),
                    flush=True,
                )
                continue
            ours, found = planned(plan), (on_cuda if args.device == "cuda" else on_fake_tensors)(plan)
            pairs = (ours.learning, found.learning), (ours.sampling, found.sampling)
            figures = " | ".join(f"{a / 1e9:.1f}, {b / 1e9:.1f} ({a / b - 1:+.0%})" for a, b in pairs)
            choice = f"{plan.micro_batch_tokens:,}{', recomputed' * plan.recompute} | {plan.running}"
            print(row, f"{choice} | {plan.peak / 1e9:.1f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
