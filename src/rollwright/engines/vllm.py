"""All that is particular to vLLM, as of 0.32."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rollwright.core.errors import InputError
from rollwright.core.protocols import Post
from rollwright.core.types import Request, derive_seed
from rollwright.engines.config import EngineConfig, EngineSpec
from rollwright.engines.servers.backend import TOKEN, IpcHandles, Launch, ServerBackend, ServerReply
from rollwright.engines.servers.host import Host

if TYPE_CHECKING:
    from rollwright.models.weights import Bucket

_DROP_CACHES = (Post("/reset_prefix_cache"), Post("/reset_encoder_cache"))
_CPU_CACHE_GB = 2.0
_NOT_A_NUMBER = -9999.0
_RESERVED = (
    *("model", "host", "port", "dtype", "seed", "api_key", "middleware", "logprobs_mode", "generation_config"),
    *("tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size", "enable_expert_parallel"),
    *("enable_return_routed_experts", "enable_scale_out", "weight_transfer_config", "mm_processor_kwargs"),
)


class Vllm(ServerBackend):
    reserved_options = _RESERVED
    health_path = "/is_paused"  # /health is answered by the front process alone
    paused_health_path = "/health"
    metrics_prefix = "vllm"
    reads_stray_placeholders = True
    calls_nccl_itself = True

    pause = (Post("/pause?mode=abort&clear_cache=true"),)
    resume = (Post("/resume"),)
    abort_all = Post("/abort_requests")
    sleep = Post("/sleep?level=1")
    wake_weights = Post("/wake_up?tags=weights")
    wake_cache = Post("/wake_up?tags=kv_cache")
    prepare_ipc = (Post("/init_weight_transfer_engine", {"init_info": {}}),)
    begin = (Post("/start_weight_update"),)

    def __init__(self, config: EngineConfig, spec: EngineSpec) -> None:
        super().__init__(config, spec)
        # vLLM has no tempered mode. Raw logprobs allow top-p and top-k, and processed ones a temperature.
        self.logprob_kind = "raw" if spec.sampling.logprob_temperature == 1 else "processed"
        if config.urls or spec.on_gpu:
            return
        if spec.routes is not None:
            raise InputError("vLLM cannot record routes on a CPU. Set model.routing_replay = false.")
        if config.ep > 1:
            raise InputError("On a CPU, vLLM crashes when experts are spread over ranks. Leave out engine.ep.")
        if spec.sampling.temperature and self.options.keys() & {"speculative_config", "spec_method"}:
            raise InputError(
                "On a CPU, vLLM's speculative decoding draws from the wrong distribution unless it is greedy. "
                "Take it out of engine.options."
            )

    def launches(self, host: Host, model: str, seed: int) -> list[Launch]:
        servers = [self._server(host, model, seed + number, role) for number, role in enumerate(self.roles)]
        return [*servers, self._router(host, servers)] if self.config.prefill else servers

    def generate(self, request: Request, image_urls: Sequence[str], routes_from: int) -> Post:
        sampling = request.sampling
        settings = {
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "logprobs": 0,
            "ignore_eos": True,
            "stop_token_ids": sorted(sampling.stop_ids),
            "stop": list(sampling.stop),
            "detokenize": bool(sampling.stop),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "routed_experts_prompt_start": routes_from,
        }
        # Unseeded, data-parallel ranks would draw alike. But seeded requests have crashed the CPU build under load.
        if self.config.deterministic or self.spec.on_gpu:
            # With the length, or a rollout that goes on would draw the same random numbers a second time.
            settings["seed"] = derive_seed(request.seed, len(request.ids))
        body = {"request_id": request.id, "token_ids": request.ids.tolist(), "sampling_params": settings}
        if image_urls:
            body["content_parts"] = [{"type": "image_url", "url": url} for url in image_urls]
        return Post("/inference/v1/generate", body)

    def parse(self, reply: Any, routes_from: int) -> ServerReply:
        (choice,) = reply["choices"]
        ids = choice["token_ids"] or []
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]] if ids else []
        routes = choice.get("routed_experts")
        return ServerReply(
            ids,
            [np.nan if each <= _NOT_A_NUMBER else each for each in logprobs],
            choice["finish_reason"],
            reply["usage"]["prompt_tokens"],
            np.load(io.BytesIO(base64.b64decode(routes)), allow_pickle=False) if routes else None,
        )

    def load(self, weights: Path) -> Sequence[Post]:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}}
        return Post("/collective_rpc", reload), *_DROP_CACHES

    def join(self, group_info: Mapping[str, Any], first_rank: int) -> Post:
        return Post("/init_weight_transfer_engine", {"init_info": {**group_info, "rank_offset": first_rank}})

    def receive(self, group: str, bucket: Bucket) -> Post:
        return Post("/update_weights", {"update_info": self.describe(bucket, "dtype_names")})

    def open_ipc(self, bucket: Bucket, handles: IpcHandles) -> Post:
        by_tensor = [{gpu: own[index][1] for gpu, own in handles.items()} for index in range(len(bucket))]
        info = {**self.describe(bucket, "dtype_names"), "ipc_handles_pickled": self.pickled(by_tensor)}
        return Post("/update_weights", {"update_info": info})

    def end(self, group: str | None) -> Sequence[Post]:
        return Post("/finish_weight_update"), *_DROP_CACHES

    def _server(self, host: Host, model: str, seed: int, role: str) -> Launch:
        config, spec = self.config, self.spec
        address, port = host.address, host.free_port()
        cache_gb = config.cache_gb or (None if spec.on_gpu else _CPU_CACHE_GB)
        settings: dict[str, Any] = {
            "model": model,
            "host": address,
            "port": port,
            "dtype": spec.model.dtype,
            "seed": seed,
            "middleware": "rollwright_vllm.RequireToken",
            "enable_scale_out": True,
            "logprobs_mode": f"{self.logprob_kind}_logprobs",
            "generation_config": "vllm",
            "tensor_parallel_size": config.tp,
            "data_parallel_size": config.server_gpus // config.tp,
            "enable_expert_parallel": config.ep > 1,
            "enable_return_routed_experts": spec.routes is not None,
            "max_num_seqs": config.max_running,
            "kv_cache_memory_bytes": int(cache_gb * 1e9) if cache_gb else None,
            "mm_processor_kwargs": spec.image_options or None,
            "disable_uvicorn_access_log": True,
        }
        environment = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": address}
        if not spec.on_gpu:
            settings |= {"enforce_eager": True, "worker_cls": "rollwright_vllm_cpu.Worker"}
            environment |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_HOST_IP": "127.0.0.1"}
            environment |= {"GLOO_SOCKET_IFNAME": "lo"}
        else:
            settings["weight_transfer_config"] = {"backend": "ipc" if spec.colocated else "nccl"}
            if spec.colocated:
                settings |= {"enable_sleep_mode": True, "gpu_memory_utilization": self.memory_share}
                environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # IPC handles come pickled, behind the token
            if config.deterministic:
                environment["VLLM_BATCH_INVARIANT"] = "1"
        if role != "whole":
            part = "kv_producer" if role == "prefill" else "kv_consumer"
            settings["kv_transfer_config"] = {"kv_connector": "NixlConnector", "kv_role": part}
            side_port = host.free_port()
            environment |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_port)}
        command = self.command("vllm.entrypoints.launchers.api_server.entry", settings | self.options)
        return Launch(role, host.url(port), command, environment, config.server_gpus)

    def _router(self, host: Host, servers: Sequence[Launch]) -> Launch:
        if host.address not in ("127.0.0.1", "::1"):
            raise InputError(
                "vLLM's router asks for no token, so engine.prefill is refused where other nodes could reach it. "
                "Keep the run on one machine, or use sglang."
            )
        members = [word for server in servers for word in (f"--{server.role}", server.url)]
        router = self.router(host, "vllm_router.launch_router", "vllm_pd_disaggregation", members)
        return replace(router, environment={"OPENAI_API_KEY": TOKEN})  # what it shows to the servers
