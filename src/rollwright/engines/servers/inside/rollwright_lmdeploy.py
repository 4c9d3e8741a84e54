"""`rollwright_lmdeploy RANK ARGUMENT...` is LMDeploy's own command, for one data-parallel rank.

Its launcher of such ranks ignores the address that it is given, and takes the machine's first GPUs whoever has them.
"""

import importlib
import os
import sys
from typing import Any


def main(rank: int) -> None:
    # It starts a Ray of its own, and must neither join the run's, whose GPUs are all taken, nor anyone else's.
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update(RAY_ADDRESS="local", RAY_USAGE_STATS_ENABLED="0")
    launcher: Any = importlib.import_module("lmdeploy.serve.openai.launch_server")

    def serve_one_rank(nodes: int, node: int, model: str, *, backend_config: Any, **settings: Any) -> None:
        backend_config.dp_rank = rank
        launcher.serve(model, backend_config=backend_config, **settings)

    launcher.launch_server = serve_one_rank
    importlib.import_module("lmdeploy.cli").run()


if __name__ == "__main__":
    main(int(sys.argv.pop(1)))
