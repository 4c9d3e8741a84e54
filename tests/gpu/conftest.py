import contextlib

import pytest


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    from tests.gpu.simulated import simulated_cuda

    with simulated_cuda() if request.param == "simulated" else contextlib.nullcontext():
        yield request.param
