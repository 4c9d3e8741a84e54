"""vLLM's CPU worker, mended. It packs weights for its kernels as it starts, but after a reload it misses two kinds."""

from typing import Any

from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):  # type: ignore[misc]
    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        for layer in self.get_model().modules():
            if isinstance(layer, ParallelLMHead):  # a tied one would stay as it was
                layer.quant_method.process_weights_after_loading(layer)
            elif hasattr(layer, "w13_weight"):  # experts would be read as if they were packed
                layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
