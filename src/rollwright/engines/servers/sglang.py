"""SGLang, as of 1.0."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.core.errors import InputError
from rollwright.core.protocols import Host, LogprobKind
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

_COUNTS = {"drafted": "spec_num_proposed_drafts", "accepted": "spec_num_correct_drafts", "passes": "spec_verify_ct"}
_RESERVED = (
    *("model_path", "model", "host", "port", "dtype", "random_seed", "api_key", "admin_api_key", "sampling_defaults"),
    *("tp_size", "tp", "ep_size", "ep", "dp_size", "attn_dp_size", "pp_size", "disaggregation_mode"),
    *("enable_return_routed_experts", "enable_deterministic_inference", "mm_process_config", "allow_auto_truncate"),
)


class Sglang(ServerBackend):
    health_path = "/health_generate"
    paused_health_path = "/model_info"  # /health would generate too, and wait for the pause to end

    pause = (Call("/pause_generation", {"mode": "abort"}),)
    resume = (Call("/continue_generation"),)
    abort_all = Call("/abort_request", {"abort_all": True})
    sleep = Call("/release_memory_occupation")
    wake_weights = Call("/resume_memory_occupation", {"tags": ["weights"]})
    wake_cache = Call("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})

    def __init__(self, config: EngineConfig, spec: ServerSpec) -> None:
        super().__init__(config, spec)
        self.refuse_options(_RESERVED)
        if spec.device != "cuda" and not config.urls:
            raise InputError("SGLang needs a CUDA device. On a CPU, set engine.kind to builtin or vllm.")

    @property
    def logprob_kind(self) -> LogprobKind:
        return "tempered"

    async def launches(self, host: Host, model: str, seed: int) -> list[Launch]:
        servers, members = [], []
        for number, role in enumerate(self.roles()):
            meeting_port = (await host.endpoint())[1] if role == "prefill" else None
            servers.append(server := await self._server(host, model, seed + number, role, meeting_port))
            members += [f"--{role}", server.url, *([str(meeting_port)] if meeting_port else [])]
        return [*servers, await self._router(host, members)] if self.config.prefill else servers

    def ask(self, question: Question) -> Call:
        sampling = question.sampling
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
            settings["sampling_seed"] = question.seed  # the server hashes it with each token's position
        body = {
            "rid": _rid(question.ticket),
            "input_ids": question.ids,
            "sampling_params": settings,
            "return_logprob": True,
        }
        if question.images:
            body["image_data"] = list(question.images)
        if self.spec.routes is not None:
            body |= {"return_routed_experts": True, "routed_experts_start_len": question.routes_from}
        return Call("/generate", body)

    def read(self, question: Question, reply: Any) -> Answer:
        meta = reply["meta_info"]
        tokens = meta.get("output_token_logprobs") or []  # a request that never left the queue has few fields
        ids, routes = [each[1] for each in tokens], None
        if ids and self.spec.routes is not None and meta.get("routed_experts"):
            rows = meta["prompt_tokens"] + len(ids) - 1 - question.routes_from
            flat = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32)
            routes = flat.reshape(rows, -1, self.spec.routes.top_k)
        return Answer(
            ids,
            [np.nan if each[0] is None else each[0] for each in tokens],
            finish_reason(meta["finish_reason"]["type"]),
            meta.get("prompt_tokens"),
            routes,
            {name: meta[key] for name, key in _COUNTS.items() if key in meta},
        )

    def abort(self, ticket: int) -> Call:
        return Call("/abort_request", {"rid": _rid(ticket)})

    def load(self, weights: Path) -> Sequence[Call]:
        return (Call("/update_weights_from_disk", {"model_path": str(weights), "flush_cache": True}),)

    async def _server(self, host: Host, model: str, seed: int, role: Role, meeting_port: int | None) -> Launch:
        config, spec = self.config, self.spec
        address, port = await host.endpoint()
        image_options = spec.chat.images and dict(spec.chat.images.options)
        settings = {
            "model_path": model,
            "host": address,
            "port": port,
            "dtype": spec.dtype,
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
            "mem_fraction_static": COLOCATED_SHARE if spec.colocated else None,
            "mm_process_config": {"image": image_options} if image_options else None,
            "disaggregation_mode": None if role == "whole" else role,
            "disaggregation_bootstrap_port": meeting_port,
            "log_level_http": "warning",
        }
        command = self.command("sglang.launch_server", *flags(settings | self.options()))
        environment = {"SGLANG_RETURN_ORIGINAL_LOGPROB": "0", "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
        return Launch(role, (address, port), command, environment, config.server_gpus)

    async def _router(self, host: Host, members: Sequence[str]) -> Launch:
        (address, port), (_, metrics_port) = await host.endpoint(), await host.endpoint()
        settings = {
            "host": address,
            "port": port,
            "prometheus_host": "127.0.0.1",
            "prometheus_port": metrics_port,
            "pd_disaggregation": True,
            "api_key": TOKEN,
            "disable_retries": True,
            "disable_circuit_breaker": True,
            "request_timeout_secs": 24 * 3600,
            "worker_startup_check_interval": 1,
        }
        command = self.command("sglang_router.launch_router", *flags(settings), *members)
        return Launch("router", (address, port), command)


def _rid(ticket: int) -> str:
    """Of one width, because an abort takes every request whose id begins with the one given."""
    return f"{ticket:016x}"
