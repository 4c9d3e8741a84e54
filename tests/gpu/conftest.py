import contextlib

import pytest


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    from tests.gpu.simulated import simulated_cuda

    with simulated_cuda() if request.param == "simulated" else contextlib.nullcontext():
        yield request.param


@pytest.fixture(
    params=[pytest.param("interpreted", marks=pytest.mark.triton), pytest.param("real", marks=pytest.mark.gpu)]
)
def triton(request):
    """A device that runs Triton's kernels."""
    from tests.gpu.simulated import simulated_cuda

    if pytest.importorskip("triton").knobs.runtime.interpret != (request.param == "interpreted"):
        pytest.skip("TRITON_INTERPRET is not set for this")
    with simulated_cuda() if request.param == "interpreted" else contextlib.nullcontext():
        yield request.param
