"""What this machine's CPU is fast at. It imports no torch, so any process can ask."""

import functools
import os
import re
from pathlib import Path

_WITHOUT_BFLOAT16 = re.compile(r"SSE41|AVX|AVX2.*|AVX512_CORE(_VNNI)?")
"""The values of oneDNN's `ONEDNN_MAX_CPU_ISA` under which it emulates bfloat16."""


def has_fast_bfloat16() -> bool:
    """Whether oneDNN multiplies in bfloat16 with AVX-512 BF16 or AMX. Emulated, it is slower than float32."""
    is_capped = _WITHOUT_BFLOAT16.fullmatch(os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper())
    return "avx512_bf16" in _description() and not is_capped


def has_amx() -> bool:
    return "amx_tile" in _description()


def blas_forgoes_avx512() -> bool:
    """MKL, which is PyTorch's BLAS, uses AVX-512 only on Intel's processors."""
    return "avx512f" in _description() and "GenuineIntel" not in _description()


@functools.cache
def _description() -> frozenset[str]:
    """Return the words in which Linux describes the CPU, such as its maker and its instruction sets."""
    about = Path("/proc/cpuinfo")
    return frozenset(about.read_text(encoding="utf-8").split() if about.exists() else ())
