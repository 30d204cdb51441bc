"""A strict stand-in for a GPU: PyCUDA's driver, CUDA graphs and TensorRT. It says nothing about speed.

Its public names are a subset of the real libraries' (`test_real_apis.py` holds that), so code that runs here
calls nothing that they lack.
"""

import gc
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest import mock

from tests.simulation import driver, graphs, tensorrt
from tests.simulation.machine import Machine


def _package(name):
    package = ModuleType(name)
    package.__spec__, package.__path__ = ModuleSpec(name, None, is_package=True), []
    return package


@contextmanager
def replaced(modules):
    """Unlike `patch.dict`, this keeps the modules that are imported meanwhile."""
    before = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(before)


def tensorrt_as(flavour):
    return {"tensorrt": None, "tensorrt_rtx": None, flavour: tensorrt.module(flavour)}


@contextmanager
def simulated_gpu(flavour="tensorrt", **settings):
    """On leaving, fails if any rule was broken or anything is still held."""
    machine = Machine(**settings)
    modules = {"pycuda": _package("pycuda"), "pycuda.driver": driver, "cuda.bindings.driver": graphs}
    with replaced(modules | tensorrt_as(flavour)), mock.patch.object(Machine, "current", machine):
        yield machine
        gc.collect()
    assert not machine.violations, machine.violations
    assert not (leaks := machine.leaks()), f"leaked: {leaks}"
