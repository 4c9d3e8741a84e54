"""`lmdeploy_on_cpu.py SCRIPT ARGUMENT...` runs a command that starts LMDeploy, with no GPU and no Ray.

Its routes, processors, engine process, scheduler, caches, sampler, model classes and weight loaders are its own.
Its decoder layers do not run: see `Agent._forward_impl`. It runs in the servers' environment.
"""

# ruff: noqa: E402
import contextlib
import hashlib
import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from torch.multiprocessing import reductions
from torch.overrides import TorchFunctionMode
from transformers.models.auto.image_processing_auto import AutoImageProcessor

transformers.utils.is_torchvision_available()  # it remembers, and so is not taken in
for absent in ("fire", "torchvision", "torchvision.transforms", "torchvision.transforms.functional"):
    sys.modules[absent] = mock.MagicMock()
os.environ.update(LMDEPLOY_ENABLE_CHECK_ENV="0", LMDEPLOY_SKIP_WARMUP="1")

from lmdeploy.pytorch.backends import selector
from lmdeploy.pytorch.backends.cuda.moe.default import TritonFusedMoEImpl
from lmdeploy.pytorch.backends.default import DefaultOpsBackend
from lmdeploy.pytorch.backends.moe import FusedMoEBuildSpec
from lmdeploy.pytorch.engine import model_agent
from lmdeploy.pytorch.engine.executor.uni_executor import UniExecutor
from lmdeploy.pytorch.engine.mp_engine import zmq_engine


class CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        if function is torch.Tensor.cuda:
            return args[0]
        return function(*map(moved, args), **{name: moved(value) for name, value in (kwargs or {}).items()})


class Ops(DefaultOpsBackend):
    @classmethod
    def build_op(cls, spec, **settings):
        if isinstance(spec, FusedMoEBuildSpec):  # it lays out the experts' weights anew after each update
            return TritonFusedMoEImpl(spec.top_k, spec.num_experts)
        with contextlib.suppress(RuntimeError):
            return super().build_op(spec, **settings)
        return mock.MagicMock()  # attention has only GPU kernels


class Agent(model_agent.BaseModelAgent):
    gates = None

    def get_free_mem(self):
        return 50_000_000

    def _forward_impl(self, inputs, cache_inputs=None):
        """A token's hidden state is its embedding times the mean gate, and its experts follow from its id."""
        model, ids = self.patched_model.get_model(), inputs.input_ids
        if self.gates is None:  # a CUDA graph goes on reading the tensors that it captured
            self.gates = [each.get_A_log_exp() for each in model.modules() if hasattr(each, "get_A_log_exp")]
        if not inputs.is_decoding:
            self._report(model)
        hidden = model.get_input_embeddings()(ids).float()
        if self.gates:
            hidden *= torch.cat(self.gates).mean() / 8
        routes = (ids[0, :, None, None] + torch.arange(3)[:, None] + torch.arange(2)) % 6
        metas = [None] * len(inputs.seq_length)
        return {"hidden_states": hidden, "all_routed_experts": routes.to(torch.uint16), "model_metas": metas}

    def _report(self, model):
        cache = self.cache_config
        facts = {
            "tokens": cache.num_gpu_blocks * cache.block_size,
            "running": cache.max_batches,
            "prefill_tokens": cache.max_prefill_token_num,
            "states": [[len(each), str(each.dtype)] for each in self.state_cache_engine.state_caches],
            "ray": {name: value for name, value in os.environ.items() if name.startswith("RAY_")},
            "addresses": [each.data_ptr() for each in model.parameters()],
            "weights": {
                name: hashlib.sha256(each.detach().float().numpy().tobytes()).hexdigest()
                for name, each in model.named_parameters()
            },
        }
        Path(os.environ["FACTS_FILE"]).write_text(json.dumps(facts))


class OneWorker(UniExecutor):
    """It passes the same calls to its worker as the Ray executor does."""

    def __init__(self, dist_config, dtype, **settings):
        CudaIsCpu().__enter__()
        super().__init__(**settings)
        for name in ("update_params", "init_weights_update_group", "update_weights_from_distributed"):
            setattr(self, name, getattr(self.model_agent, name))

    def wakeup(self, tags=None):
        if tags is None or "kv_cache" in tags:
            self.update_configs()
        super().wakeup(tags)


def processor_without_video(folder, **settings):
    """The part for video needs torchvision."""
    kind = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
    takes_none = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return takes_none(
        AutoImageProcessor.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder), None
    )


def main(script, *arguments):
    for name in ("Stream", "Event", "current_stream", "synchronize"):
        setattr(torch.cuda, name, lambda *_, **__: mock.Mock(**{"query.return_value": True}))
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.cuda.current_device = lambda: "cpu"
    reductions.rebuild_cuda_tensor = lambda values, shape, *_: torch.tensor(values).view(shape)
    transformers.AutoProcessor.from_pretrained = processor_without_video
    selector._get_backend = lambda: Ops
    model_agent.BaseModelAgent = Agent
    sys.modules["lmdeploy.pytorch.engine.executor.ray_executor"] = SimpleNamespace(RayExecutor=OneWorker)
    sys.modules["fla.modules"] = SimpleNamespace(FusedRMSNormGated=lambda size, **_: torch.nn.RMSNorm(size))
    fork = multiprocessing.get_context("fork")  # a spawned process would have none of the above
    zmq_engine.mp = SimpleNamespace(Manager=fork.Manager, get_context=lambda _: fork)
    sys.argv[:] = script, *arguments
    sys.path.insert(0, str(Path(script).parent))
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
