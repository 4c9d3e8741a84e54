"""`rollwright_lmdeploy RANK ARGUMENT...` is LMDeploy's own command, for one data-parallel rank.

Its launcher of such ranks ignores the address that it is given, and takes the machine's first GPUs whoever has them.
`read_folder` and `keep_gates_fresh` run in its workers, as they unpickle the body of a call to /update_weights.
"""

import base64
import importlib
import io
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_OF_ANOTHER_RAY = (
    *("RAY_JOB_", "RAY_RAYLET_PID", "RAY_NAMESPACE", "RAY_REDIS_ADDRESS", "RAY_RUNTIME_ENV_HOOK", "RAY_OVERRIDE_"),
    "RAY_max_direct_call_object_size",
)
_OBJECT_STORE_BYTES = 4 << 30
"""Its default is 80 GB, and Ray refuses to start if /dev/shm has not that much for each server."""


def main(rank: int) -> None:
    _keep_ray_private()
    _send_routes_as_bytes()
    launcher: Any = importlib.import_module("lmdeploy.serve.openai.launch_server")

    def serve_one_rank(nodes: int, node: int, model: str, *, backend_config: Any, **settings: Any) -> None:
        backend_config.dp_rank = rank
        launcher.serve(model, backend_config=backend_config, **settings)

    launcher.launch_server = serve_one_rank
    importlib.import_module("lmdeploy.cli").run()


def read_folder(folder: str) -> list[Any]:
    """Return a folder's weights in the form of CUDA IPC handles. They are mapped, so a rank reads only its own."""
    from safetensors.torch import load_file

    def open_handle(tensor: Any, *unused: object) -> Any:  # the worker sets argument 6, and clones the result
        return SimpleNamespace(clone=lambda: tensor)

    files = sorted(Path(folder).glob("model*.safetensors"))
    if not files:
        raise FileNotFoundError(f"{folder} holds no weights.")
    return [(name, (open_handle, (each, *[None] * 6))) for file in files for name, each in load_file(file).items()]


def keep_gates_fresh() -> list[Any]:
    """Linear attention caches exp(A_log) for good. Have it refreshed after each update, where CUDA graphs read it."""

    def update_weights(layer: Any) -> None:
        if layer.A_log_exp is not None:
            layer.A_log_exp.copy_(-layer.A_log.float().exp())

    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("lmdeploy.pytorch.models."):
            for name, kind in vars(module).items():
                if name.endswith("GatedDeltaNet") and hasattr(kind, "get_A_log_exp"):
                    kind.update_weights = update_weights
    return []


def _keep_ray_private() -> None:
    """It starts a Ray of its own, and must neither join the run's, whose GPUs are all taken, nor anyone else's."""
    for name in [name for name in os.environ if name.startswith(_OF_ANOTHER_RAY)]:
        del os.environ[name]
    os.environ.update(RAY_ADDRESS="local", RAY_USAGE_STATS_ENABLED="0")
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # its name aside, this keeps Ray on loopback
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.environ["ROLLWRIGHT_ENGINE_TOKEN"])
    os.environ.setdefault("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", str(_OBJECT_STORE_BYTES))


def _send_routes_as_bytes() -> None:
    """As nested JSON, the routes of one long rollout hold the server's event loop for seconds."""
    import numpy as np

    endpoint: Any = importlib.import_module("lmdeploy.serve.openai.endpoints.generate")
    meta_info = importlib.import_module("lmdeploy.serve.openai.protocol").GenerateReqMetaOutput

    def with_encoded_routes(*, routed_experts: Any = None, **fields: Any) -> Any:
        if isinstance(routed_experts, np.ndarray):
            np.save(file := io.BytesIO(), routed_experts)
            routed_experts = "npy:" + base64.b64encode(file.getvalue()).decode()
        return meta_info(routed_experts=routed_experts, **fields)

    endpoint.GenerateReqMetaOutput = with_encoded_routes


if __name__ == "__main__":
    main(int(sys.argv.pop(1)))
