"""All that is particular to LMDeploy's PyTorch engine, as of 0.18."""

from __future__ import annotations

from collections.abc import Sequence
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


class Lmdeploy(ServerBackend):
    reserved_options = (
        *("backend", "server_name", "server_port", "dtype", "api_keys", "logprobs_mode", "generation_config"),
        *("tp", "dp", "ep", "role", "max_batch_size", "enable_abort_handling", "enable_return_routed_experts"),
        "distributed_executor_backend",  # with this flag, a reply holds a key into a Ray store in place of its routes
        "enable_prefix_caching",  # no call empties that cache when the weights change
    )
    logprob_kind = "raw"
    health_path = paused_health_path = "/health"
    metrics_prefix = "lmdeploy"
    finds_stop_strings = False  # it turns each into single tokens
    answers_while_waking = False

    abort_all = Post("/abort_request", {"abort_all": True})
    pause, resume = (abort_all,), ()  # it has no pause, so the replica's own must do
    sleep = Post("/sleep?level=1")
    wake_weights = Post("/wakeup?tags=weights")
    wake_cache = Post("/wakeup?tags=kv_cache")

    def __init__(self, config: EngineConfig, spec: EngineSpec) -> None:
        super().__init__(config, spec)
        if not config.urls and not (spec.on_gpu and spec.model.dtype != "float32"):
            raise InputError(
                f"LMDeploy needs float16 or bfloat16 on a CUDA device, and this run has {spec.model.dtype} on "
                f"{spec.model.device}. Choose another engine.kind."
            )

    @staticmethod
    def check_config(config: EngineConfig) -> None:
        if config.cache_gb is not None:
            raise ValueError("engine.cache_gb has no meaning for lmdeploy; set cache_max_entry_count in engine.options")
        if config.deterministic:
            raise ValueError("engine.deterministic needs vllm or sglang: LMDeploy's /generate takes no seed")
        if config.prefill:
            raise ValueError("engine.prefill needs vllm or sglang: LMDeploy's router takes no token ids")
        if config.urls and config.ep > config.tp:
            raise ValueError("with engine.ep above engine.tp, LMDeploy is several servers, which the run must launch")
        if config.urls and config.transport in ("disk", "restart"):
            raise ValueError("a running LMDeploy server reads no folder, so engine.transport must be stream")

    def launches(self, host: Host, model: str, seed: int) -> list[Launch]:
        """A server for each data-parallel rank of attention. It seeds each request by itself."""
        config, spec = self.config, self.spec
        ranks, master_port = config.server_gpus // config.tp, host.free_port()
        launches = []
        for rank in range(ranks):
            address, port = host.address, host.free_port()
            settings = {
                "backend": "pytorch",
                "server_name": address,
                "server_port": port,
                "dtype": spec.model.dtype,
                "api_keys": TOKEN,
                "logprobs_mode": "raw_logprobs",
                "generation_config": "lmdeploy",
                "tp": config.tp,
                "dp": ranks,
                "ep": config.ep,
                "max_batch_size": config.max_running,
                "enable_abort_handling": True,
                "enable_return_routed_experts": spec.routes is not None,
                "cache_max_entry_count": self.memory_share,
            }
            words = str(rank), "serve", "api_server", model
            command = self.command("rollwright_lmdeploy", settings | self.options, *words)
            environment = {
                "LMDEPLOY_EXECUTOR_BACKEND": "ray",  # the only one that takes new weights
                "LMDEPLOY_DP_MASTER_ADDR": "127.0.0.1",
                "LMDEPLOY_DP_MASTER_PORT": str(master_port),
                "UVICORN_LOG_LEVEL": "warning",
            }
            launches.append(Launch("whole", host.url(port), command, environment, config.tp))
        return launches

    def generate(self, request: Request, image_urls: Sequence[str], routes_from: int) -> Post:
        sampling = request.sampling
        body = {
            "session_id": int(request.id),
            "input_ids": request.ids.tolist(),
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
        if image_urls and self.spec.image_options is not None:
            body |= {"image_data": list(image_urls), "mm_processor_kwargs": self.spec.image_options}
        return Post("/generate", body)

    def parse(self, reply: Any, routes_from: int) -> ServerReply:
        meta = reply["meta_info"]
        routes = meta["routed_experts"]
        if isinstance(routes, str):
            raise ValueError("it holds a key into a Ray store, and not the routes; see docs/engines.md")
        return ServerReply(
            reply["output_ids"],
            [np.nan if logprob is None else logprob for logprob, _ in meta["output_token_logprobs"] or []],
            meta["finish_reason"]["type"],
            meta["prompt_tokens"],
            np.array(routes[routes_from:], np.int32) if routes else None,
        )

    def open_ipc(self, bucket: Bucket, handles: IpcHandles) -> Post:
        by_rank = [self.pickled(list(zip(bucket, own, strict=True))) for own in handles.values()]
        return Post("/update_weights", {"serialized_named_tensors": by_rank})

    def end(self, group: str | None) -> Sequence[Post]:
        if group is None:
            return (Post("/update_weights", {"serialized_named_tensors": self.pickled([]), "finished": True}),)
        empty = self.receive(group, {})
        return (Post(empty.path, {**empty.body, "finished": True}),)
