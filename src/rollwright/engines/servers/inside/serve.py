"""`serve.py MODULE ARGUMENT...` is `python -m MODULE ARGUMENT...`, with the token put in and this folder importable."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

_LIST_GPUS = (
    "import torch; print(*(torch.cuda.get_device_properties(n).uuid for n in range(torch.cuda.device_count())))"
)


def main(module: str, *arguments: str) -> None:
    # As if its environment were active: servers call ninja and other tools that were installed beside them.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    # Workers that it starts in other ways than by a fork must find this folder too.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))
    if file := os.environ.get("ROLLWRIGHT_GPU_FILE"):  # asked in another process, since one that uses CUDA cannot fork
        Path(file).write_bytes(subprocess.check_output([sys.executable, "-c", _LIST_GPUS], timeout=600))
    token = os.environ["ROLLWRIGHT_ENGINE_TOKEN"]
    sys.argv[1:] = [token if word == "<token>" else word for word in arguments]
    os.environ.update({name: token for name, value in os.environ.items() if value == "<token>"})
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except ImportError:
        print(f"If {sys.executable} is not the server's environment, set engine.python.", file=sys.stderr)
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
