"""LMDeploy's PyTorch engine, as of 0.18."""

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
    ServerBackend,
    finish_reason,
    flags,
)
from rollwright.engines.servers.client import Call
from rollwright.engines.servers.spec import ServerSpec

_RESERVED = (
    *("backend", "server_name", "server_port", "dtype", "api_keys", "logprobs_mode", "generation_config"),
    *("tp", "dp", "ep", "role", "max_batch_size", "enable_abort_handling", "enable_return_routed_experts"),
    "distributed_executor_backend",  # with this flag, a reply holds a key into a Ray store in place of its routes
    "enable_prefix_caching",  # no call empties that cache when the weights change
)


class Lmdeploy(ServerBackend):
    health_path = paused_health_path = "/health"
    metrics_prefix = "lmdeploy"
    finds_stop_strings = False  # it turns each into single tokens
    answers_while_waking = False

    abort_all = Call("/abort_request", {"abort_all": True})
    pause, resume = (abort_all,), ()  # it has no pause, so the replica's own must do
    sleep = Call("/sleep?level=1")
    wake_weights = Call("/wakeup?tags=weights")
    wake_cache = Call("/wakeup?tags=kv_cache")

    def __init__(self, config: EngineConfig, spec: ServerSpec) -> None:
        super().__init__(config, spec)
        self.refuse_options(_RESERVED)
        if not config.urls and (spec.device, spec.dtype) != ("cuda", "bfloat16"):
            raise InputError(
                f"LMDeploy needs bfloat16 on a CUDA device, and this run has {spec.dtype} on {spec.device}. "
                "Choose another engine.kind."
            )

    @property
    def logprob_kind(self) -> LogprobKind:
        return "raw"

    async def launches(self, host: Host, model: str, seed: int) -> list[Launch]:
        """A server for each data-parallel rank of attention. It seeds each request by itself."""
        config, spec = self.config, self.spec
        ranks, (_, meeting_port) = config.server_gpus // config.tp, await host.endpoint()
        launches = []
        for rank in range(ranks):
            address, port = await host.endpoint()
            settings = {
                "backend": "pytorch",
                "server_name": address,
                "server_port": port,
                "dtype": spec.dtype,
                "api_keys": TOKEN,
                "logprobs_mode": "raw_logprobs",
                "generation_config": "lmdeploy",
                "tp": config.tp,
                "dp": ranks,
                "ep": config.ep,
                "max_batch_size": config.max_running,
                "enable_abort_handling": True,
                "enable_return_routed_experts": spec.routes is not None,
                "cache_max_entry_count": COLOCATED_SHARE if spec.colocated else None,
            }
            arguments = flags(settings | self.options())
            command = self.command("rollwright_lmdeploy", str(rank), "serve", "api_server", model, *arguments)
            environment = {
                "LMDEPLOY_EXECUTOR_BACKEND": "ray",  # the only one that takes new weights
                "LMDEPLOY_DP_MASTER_ADDR": "127.0.0.1",
                "LMDEPLOY_DP_MASTER_PORT": str(meeting_port),
                "UVICORN_LOG_LEVEL": "warning",
            }
            launches.append(Launch("whole", (address, port), command, environment, config.tp))
        return launches

    def ask(self, question: Question) -> Call:
        sampling = question.sampling
        body = {
            "session_id": question.ticket,
            "input_ids": question.ids,
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            # Never ignore_eos, with which it forbids the stop tokens and so changes the distribution.
            "stop_token_ids": sorted(sampling.stop_ids),
            "include_stop_str_in_output": True,
            "skip_special_tokens": False,
            "return_logprob": True,
            "return_routed_experts": self.spec.routes is not None,
        }
        if question.images and self.spec.chat.images:
            body |= {"image_data": list(question.images), "mm_processor_kwargs": dict(self.spec.chat.images.options)}
        return Call("/generate", body)

    def read(self, question: Question, reply: Any) -> Answer:
        meta = reply["meta_info"]
        if isinstance(routes := meta["routed_experts"], str):
            raise ValueError("it holds a key into a Ray store, and not the routes; see docs/engines.md")
        return Answer(
            reply["output_ids"],
            [np.nan if logprob is None else logprob for logprob, _ in meta["output_token_logprobs"] or []],
            finish_reason(meta["finish_reason"]["type"]),
            meta["prompt_tokens"],
            np.array(routes[question.routes_from :], np.int32) if routes else None,
        )

    def abort(self, ticket: int) -> Call:
        return Call("/abort_request", {"session_id": ticket})

    def load(self, weights: Path) -> None:
        return None
