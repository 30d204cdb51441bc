import os
from contextlib import ExitStack

import pytest

from headrace.pipeline.engines.gpu.libraries import why_no_gpu
from tests.simulation import simulated_gpu

ON_GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def _open(name, stack):
    if name == "gpu":
        if os.environ.get("HEADRACE_TEST_ENGINE"):
            from tests.simulation.torch_kernels import test_engine

            stack.enter_context(test_engine())
        if reason := why_no_gpu():
            pytest.skip(reason)
    elif name != "onnxruntime":
        stack.enter_context(simulated_gpu(name.removeprefix("simulated-"), seed=len(name)))
    return "onnxruntime" if name == "onnxruntime" else "tensorrt"


@pytest.fixture(params=["onnxruntime", "simulated-tensorrt", "simulated-tensorrt_rtx", ON_GPU])
def backend(request):
    with ExitStack() as stack:
        yield _open(request.param, stack)


@pytest.fixture(params=["simulated-tensorrt", ON_GPU])
def tensorrt(request):
    with ExitStack() as stack:
        yield _open(request.param, stack)
