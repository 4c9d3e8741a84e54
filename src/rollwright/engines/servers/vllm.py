"""vLLM, as of 0.32."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.core.errors import InputError
from rollwright.core.protocols import Host, LogprobKind
from rollwright.core.types import derive_seed
from rollwright.engines.config import EngineConfig
from rollwright.engines.servers.backend import (
    COLOCATED_SHARE,
    TOKEN,
    Answer,
    Launch,
    Question,
    Role,
    ServerBackend,
    finish_reason,
    flags,
)
from rollwright.engines.servers.client import Call
from rollwright.engines.servers.spec import ServerSpec

DROP_CACHES = (Call("/reset_prefix_cache"), Call("/reset_encoder_cache"))
_CPU_CACHE_GB = 2.0
_NOT_A_NUMBER = -9999.0
_RESERVED = (
    *("model", "host", "port", "dtype", "seed", "api_key", "middleware", "logprobs_mode", "generation_config"),
    *("tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size", "enable_expert_parallel"),
    *("enable_return_routed_experts", "enable_scale_out", "weight_transfer_config", "mm_processor_kwargs"),
)


class Vllm(ServerBackend):
    health_path = "/is_paused"  # /health is answered by the front process alone
    paused_health_path = "/health"
    metrics_prefix = "vllm"
    reads_stray_placeholders = True

    pause = (Call("/pause?mode=abort&clear_cache=true"),)
    resume = (Call("/resume"),)
    abort_all = Call("/abort_requests")
    sleep = Call("/sleep?level=1")
    wake_weights = Call("/wake_up?tags=weights")
    wake_cache = Call("/wake_up?tags=kv_cache")

    def __init__(self, config: EngineConfig, spec: ServerSpec) -> None:
        super().__init__(config, spec)
        self.refuse_options(_RESERVED)
        self._on_cpu = spec.device != "cuda"
        if config.urls or not self._on_cpu:
            return
        if spec.routes is not None:
            raise InputError("vLLM cannot record routes on a CPU. Set model.routing_replay = false.")
        if config.ep > 1:
            raise InputError("On a CPU, vLLM crashes when experts are spread over ranks. Leave out engine.ep.")
        if spec.sampling.temperature and self.options().keys() & {"speculative_config", "spec_method"}:
            raise InputError(
                "On a CPU, vLLM's speculative decoding draws from the wrong distribution unless it is greedy. "
                "Take it out of engine.options."
            )

    @property
    def logprob_kind(self) -> LogprobKind:
        """It has no mode between the two. Raw logprobs allow top-p and top-k, and processed ones a temperature."""
        return "raw" if self.spec.sampling.logprob_temperature == 1 else "processed"

    async def launches(self, host: Host, model: str, seed: int) -> list[Launch]:
        servers = [await self._server(host, model, seed + number, role) for number, role in enumerate(self.roles())]
        return [*servers, await self._router(host, servers)] if self.config.prefill else servers

    def ask(self, question: Question) -> Call:
        sampling = question.sampling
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
            "routed_experts_prompt_start": question.routes_from,
        }
        # Unseeded, data-parallel ranks would draw alike. But seeded requests have crashed the CPU build under load.
        if self.config.deterministic or not self._on_cpu:
            # With the length, or a rollout that goes on would draw the same random numbers a second time.
            settings["seed"] = derive_seed(question.seed, len(question.ids))
        body = {"request_id": str(question.ticket), "token_ids": question.ids, "sampling_params": settings}
        if question.images:
            body["content_parts"] = [{"type": "image_url", "url": url} for url in question.images]
        return Call("/inference/v1/generate", body)

    def read(self, question: Question, reply: Any) -> Answer:
        (choice,) = reply["choices"]
        ids = choice["token_ids"] or []
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]] if ids else []
        routes = choice.get("routed_experts")
        return Answer(
            ids,
            [np.nan if each <= _NOT_A_NUMBER else each for each in logprobs],
            finish_reason(choice["finish_reason"]),
            reply["usage"]["prompt_tokens"],
            np.load(io.BytesIO(base64.b64decode(routes)), allow_pickle=False) if routes else None,
        )

    def abort(self, ticket: int) -> Call:
        if self.config.prefill:  # the router renames each request, so all are interrupted, and the others go on
            return self.abort_all
        return Call("/abort_requests", {"request_ids": [f"generate-tokens-{ticket}"]})

    def load(self, weights: Path) -> Sequence[Call]:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}}
        return Call("/collective_rpc", reload), *DROP_CACHES

    async def _server(self, host: Host, model: str, seed: int, role: Role) -> Launch:
        config, spec = self.config, self.spec
        address, port = await host.endpoint()
        cache_gb = config.cache_gb or (_CPU_CACHE_GB if self._on_cpu else None)
        settings: dict[str, Any] = {
            "model": model,
            "host": address,
            "port": port,
            "dtype": spec.dtype,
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
            "mm_processor_kwargs": (spec.chat.images and dict(spec.chat.images.options)) or None,
            "disable_uvicorn_access_log": True,
        }
        environment = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": address}
        if self._on_cpu:
            settings |= {"enforce_eager": True, "worker_cls": "rollwright_vllm_cpu.Worker"}
            environment |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_HOST_IP": "127.0.0.1"}
            environment |= {"GLOO_SOCKET_IFNAME": "lo"}
        else:
            settings["weight_transfer_config"] = {"backend": "ipc" if spec.colocated else "nccl"}
            if spec.colocated:
                settings |= {"enable_sleep_mode": True, "gpu_memory_utilization": COLOCATED_SHARE}
                environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # IPC handles come pickled, behind the token
            if config.deterministic:
                environment["VLLM_BATCH_INVARIANT"] = "1"
        if role != "whole":
            part = "kv_producer" if role == "prefill" else "kv_consumer"
            settings["kv_transfer_config"] = {"kv_connector": "NixlConnector", "kv_role": part}
            _, side_port = await host.endpoint()
            environment |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_port)}
        command = self.command("vllm.entrypoints.launchers.api_server.entry", *flags(settings | self.options()))
        return Launch(role, (address, port), command, environment, config.server_gpus)

    async def _router(self, host: Host, servers: Sequence[Launch]) -> Launch:
        (address, port), (_, metrics_port) = await host.endpoint(), await host.endpoint()
        if address not in ("127.0.0.1", "::1"):
            raise InputError(
                "vLLM's router asks for no token, so engine.prefill is refused where other nodes could reach it. "
                "Keep the run on one machine, or use sglang."
            )
        settings = {
            "host": address,
            "port": port,
            "prometheus_host": "127.0.0.1",
            "prometheus_port": metrics_port,
            "vllm_pd_disaggregation": True,
            "api_key": TOKEN,
            "disable_retries": True,
            "disable_circuit_breaker": True,
            "request_timeout_secs": 24 * 3600,
            "worker_startup_check_interval": 1,
        }
        members = [word for server in servers for word in (f"--{server.role}", server.url)]
        command = self.command("vllm_router.launch_router", *flags(settings), *members)
        return Launch("router", (address, port), command, {"OPENAI_API_KEY": TOKEN})  # what it shows to the servers
