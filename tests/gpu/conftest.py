import contextlib

import pytest

REAL = pytest.param("real", marks=pytest.mark.gpu)


@contextlib.contextmanager
def _cuda(is_real):
    """Nothing is compiled, which would take each tiny model half a minute. Tests of that go without these fixtures."""
    import torch

    from tests.gpu.simulated import simulated_cuda

    with torch.compiler.set_stance("force_eager") if is_real else simulated_cuda():
        yield


@pytest.fixture(params=["simulated", REAL])
def cuda(request):
    with _cuda(request.param == "real"):
        yield request.param


@pytest.fixture(params=[pytest.param("interpreted", marks=pytest.mark.triton), REAL])
def triton(request, monkeypatch):
    """A device that runs Triton's kernels."""
    if pytest.importorskip("triton").knobs.runtime.interpret != (request.param == "interpreted"):
        pytest.skip("TRITON_INTERPRET is not set for this")
    if request.param == "interpreted":  # where an empty split is not free
        monkeypatch.setattr("rollwright.models.kernels.triton_attention._MOST_SPLITS", 4)
    with _cuda(request.param == "real"):
        yield request.param
