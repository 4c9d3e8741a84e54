"""All that is particular to SGLang, as of 1.0."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rollwright.core.errors import InputError
from rollwright.core.protocols import Post
from rollwright.core.types import Request
from rollwright.engines.config import EngineConfig, EngineSpec
from rollwright.engines.servers.backend import TOKEN, IpcHandles, Launch, ServerBackend, ServerReply
from rollwright.engines.servers.host import Host

if TYPE_CHECKING:
    from rollwright.models.weights import Bucket

_COUNTS = {"drafted": "spec_num_proposed_drafts", "accepted": "spec_num_correct_drafts", "passes": "spec_verify_ct"}
_DEVICE_ARGUMENT = 6
_RESERVED = (
    *("model_path", "model", "host", "port", "dtype", "random_seed", "api_key", "admin_api_key", "sampling_defaults"),
    *("tp_size", "tp", "ep_size", "ep", "dp_size", "attn_dp_size", "pp_size", "disaggregation_mode"),
    *("enable_return_routed_experts", "enable_deterministic_inference", "mm_process_config", "allow_auto_truncate"),
)


@dataclass(frozen=True)
class _SharedTensor:
    """It unpickles as the tensor. SGLang takes a UUID for the device's number, which differs between processes."""

    handle: tuple[Any, tuple[Any, ...]]
    gpu: str

    def __reduce__(self) -> tuple[Any, ...]:
        function, arguments = self.handle
        return function, (*arguments[:_DEVICE_ARGUMENT], self.gpu, *arguments[_DEVICE_ARGUMENT + 1 :])


class Sglang(ServerBackend):
    reserved_options = _RESERVED
    logprob_kind = "tempered"
    health_path = "/health_generate"
    paused_health_path = "/model_info"  # /health would generate too, and wait for the pause to end

    pause = (Post("/pause_generation", {"mode": "abort"}),)
    resume = (Post("/continue_generation"),)
    abort_all = Post("/abort_request", {"abort_all": True})
    sleep = Post("/release_memory_occupation")
    wake_weights = Post("/resume_memory_occupation", {"tags": ["weights"]})
    wake_cache = Post("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})
    begin = (Post("/begin_weight_update"),)

    def __init__(self, config: EngineConfig, spec: EngineSpec) -> None:
        super().__init__(config, spec)
        if not (spec.on_gpu or config.urls):
            raise InputError("SGLang needs a CUDA device. On a CPU, set engine.kind to builtin or vllm.")

    @staticmethod
    def check_config(config: EngineConfig) -> None:
        if config.cache_gb is not None:
            raise ValueError("engine.cache_gb has no meaning for sglang; set mem_fraction_static in engine.options")

    def launches(self, host: Host, model: str, seed: int) -> list[Launch]:
        servers, members = [], []
        for number, role in enumerate(self.roles):
            bootstrap_port = host.free_port() if role == "prefill" else None
            servers.append(self._server(host, model, seed + number, role, bootstrap_port))
            members += [f"--{role}", servers[-1].url]
            if bootstrap_port:
                members.append(str(bootstrap_port))
        if self.config.prefill:
            servers.append(self.router(host, "sglang_router.launch_router", "pd_disaggregation", members))
        return servers

    def generate(self, request: Request, image_urls: Sequence[str], routes_from: int) -> Post:
        sampling = request.sampling
        settings = {
            "max_new_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "ignore_eos": not sampling.stop_ids,  # it would ignore the stop ids too
            "stop_token_ids": sorted(sampling.stop_ids),
            "stop": list(sampling.stop),
            "no_stop_trim": True,
            "skip_special_tokens": False,
        }
        if self.config.deterministic:
            settings["sampling_seed"] = request.seed  # the server hashes it with each token's position
        body = {
            "rid": request.id,
            "input_ids": request.ids.tolist(),
            "sampling_params": settings,
            "return_logprob": True,
        }
        if image_urls:
            body["image_data"] = list(image_urls)
        if self.spec.routes is not None:
            body |= {"return_routed_experts": True, "routed_experts_start_len": routes_from}
        return Post("/generate", body)

    def parse(self, reply: Any, routes_from: int) -> ServerReply:
        meta = reply["meta_info"]
        tokens = meta.get("output_token_logprobs") or []  # a request that never left the queue has few fields
        ids, routes = [each[1] for each in tokens], None
        if ids and self.spec.routes is not None and meta.get("routed_experts"):
            rows = meta["prompt_tokens"] + len(ids) - 1 - routes_from
            flat = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32)
            routes = flat.reshape(rows, -1, self.spec.routes.top_k)
        return ServerReply(
            ids,
            [np.nan if each[0] is None else each[0] for each in tokens],
            meta["finish_reason"]["type"],
            meta.get("prompt_tokens"),
            routes,
            {name: meta[key] for name, key in _COUNTS.items() if key in meta},
        )

    def load(self, weights: Path) -> Sequence[Post]:
        return (Post("/update_weights_from_disk", {"model_path": str(weights), "flush_cache": True}),)

    def receive(self, group: str, bucket: Bucket) -> Post:
        body = {**self.describe(bucket), "group_name": group, "flush_cache": False}
        return Post("/update_weights_from_distributed", body)

    def open_ipc(self, bucket: Bucket, handles: IpcHandles) -> Post:
        by_rank = [
            self.pickled([(name, _SharedTensor(handle, gpu)) for name, handle in zip(bucket, own, strict=True)])
            for gpu, own in handles.items()
        ]
        return Post("/update_weights_from_tensor", {"serialized_named_tensors": by_rank, "flush_cache": False})

    def end(self, group: str | None) -> Sequence[Post]:
        return Post("/end_weight_update"), Post("/flush_cache")

    def _server(self, host: Host, model: str, seed: int, role: str, bootstrap_port: int | None) -> Launch:
        config, spec = self.config, self.spec
        address, port = host.address, host.free_port()
        settings = {
            "model_path": model,
            "host": address,
            "port": port,
            "dtype": spec.model.dtype,
            "random_seed": seed,
            "api_key": TOKEN,
            "admin_api_key": TOKEN,
            "sampling_defaults": "openai",
            # Its tp_size counts all the GPUs, which attention divides into data-parallel groups.
            "tp_size": config.server_gpus,
            "attn_dp_size": config.server_gpus // config.tp,
            "ep_size": config.ep,
            "max_running_requests": config.max_running,
            "enable_return_routed_experts": spec.routes is not None,
            "enable_deterministic_inference": config.deterministic,
            "enable_memory_saver": spec.colocated,
            "enable_weights_cpu_backup": spec.colocated,
            "mem_fraction_static": self.memory_share,
            "mm_process_config": {"image": spec.image_options} if spec.image_options else None,
            "disaggregation_mode": None if role == "whole" else role,
            "disaggregation_bootstrap_port": bootstrap_port,
            "log_level_http": "warning",
        }
        command = self.command("sglang.launch_server", settings | self.options)
        environment = {"SGLANG_RETURN_ORIGINAL_LOGPROB": "0", "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
        return Launch(role, host.url(port), command, environment, config.server_gpus)
