"""The simulation's names and signatures, against the real TensorRT 10, 11 and RTX, PyCUDA and cuda-bindings.

The product runs on the simulation, so it calls nothing outside what is checked here.
"""

import inspect
import json
import os
import re
import subprocess
import sys
import tarfile
from enum import Enum

import cuda.bindings.driver
import pytest

from tests.simulation import driver, graphs, tensorrt
from tests.support.kafka import CACHE

LINKED = """createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL initLibNvInferPlugins
createNvOnnxParserRefitter_INTERNAL createNvOnnxParser_INTERNAL getBuilderPluginRegistry getNvOnnxParserVersion
getPluginRegistry"""
DUMP = """
import importlib, json, sys
def walk(owner, prefix, depth):
    for name in dir(owner):
        if name == "__init__" or not name.startswith("_"):
            member = getattr(owner, name)
            yield prefix + name, member.__doc__ or ""
            if isinstance(member, type) and depth:
                yield from walk(member, f"{prefix}{name}.", depth - 1)
print(json.dumps(dict(walk(importlib.import_module(sys.argv[1]), "", 2))))
"""


def pip(folder, *arguments):
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        subprocess.run([sys.executable, "-m", "pip", "-q", *arguments, partial, "--no-deps"], check=True)
        partial.rename(folder)
    return folder


def surface(owner, prefix=""):
    """Each public name that a simulated module defines, with its parameters if it is a function."""
    for name, member in vars(owner).items():
        member = getattr(member, "__func__", member)
        foreign = not getattr(member, "__module__", "").startswith("tests.simulation") or inspect.ismodule(member)
        if name.startswith("_") or (not prefix and (foreign or member.__module__.endswith("machine"))):
            continue
        if inspect.isfunction(member):
            yield prefix + name, [one for one in inspect.signature(member).parameters if one != "self"]
        else:
            yield prefix + name, None
        if isinstance(member, type) and issubclass(member, Enum):
            yield from ((f"{prefix}{name}.{choice}", None) for choice in member.__members__)
        elif isinstance(member, type):
            for base in member.__mro__[:-1]:
                yield from surface(base, f"{prefix}{name}.") if base.__module__.startswith("tests") else ()


def accepts(doc, name, parameters):
    """Whether a signature in a docstring starts with these parameters, and has defaults for the rest."""
    for arguments in re.findall(rf"(?m)^(?:\d+\. )?{name}\((.*?)\)(?: ->.*)?$", doc):
        parts = [part for part in re.sub(r"\[[^]]*\]|<[^>]*>", "", arguments).split(", ") if part]
        parts = [part for part in parts if not part.startswith("self")]
        names = [part.split(":")[0].split()[-1] for part in parts]
        same = all(real in (ours, f"arg{at}") for at, (real, ours) in enumerate(zip(names, parameters, strict=False)))
        if same and len(names) >= len(parameters) and all("=" in part for part in parts[len(parameters) :]):
            return True
    return False


def mismatches(ours, docs):
    return [
        name
        for name, parameters in ours.items()
        if name not in docs or (parameters is not None and not accepts(docs[name], name.split(".")[-1], parameters))
    ]


@pytest.mark.parametrize("package", ["tensorrt-cu12-bindings==10.3.0", "tensorrt-cu13-bindings==11.4.0.106", "rtx"])
def test_tensorrt_has_all_that_is_simulated(package, tmp_path):
    module, env = "tensorrt_rtx", os.environ
    if package != "rtx":
        # The bindings can describe themselves once they load, and empty libraries are enough for that.
        source = "".join(f"void {symbol}(void) {{}}" for symbol in LINKED.split())
        for library in ("nvinfer", "nvonnxparser", "nvinfer_plugin"):
            path = tmp_path / f"lib{library}.so.{package.split('==')[1][:2]}"
            subprocess.run(["cc", "-shared", "-x", "c", "-", "-o", path], input=source, text=True, check=True)
        folder = pip(CACHE / f"{package}-{sys.implementation.cache_tag}", "install", package, "--target")
        module, env = "tensorrt_bindings", env | {"PYTHONPATH": str(folder), "LD_LIBRARY_PATH": str(tmp_path)}
    docs = json.loads(subprocess.check_output([sys.executable, "-c", DUMP, module], env=env))
    ours = dict(surface(tensorrt.module("tensorrt_rtx")))
    if package != "rtx":
        ours = {name: value for name, value in ours.items() if not tensorrt.RTX_ONLY & set(name.split("."))}
    assert len(ours) > 60
    assert not mismatches(ours, docs)
    wrong = {"Builder.create_network": ["flags", "more"], "OnnxParser.get_error": [], "Builder.build_engine": None}
    assert mismatches(wrong, docs) == list(wrong)


def test_cuda_bindings_has_all_that_is_simulated():
    ours, real = dict(surface(graphs)), cuda.bindings.driver
    docs = {name: getattr(real, name).__doc__ or "" for name in dir(real)}
    docs |= {
        f"{kind}.{name}": "" for kind in ("CUresult", "CUstreamCaptureMode") for name in getattr(real, kind).__members__
    }
    assert len(ours) > 10
    assert not mismatches(ours, docs)
    assert int(real.CUstream(1234)) == 1234 and not real.CUresult.CUDA_SUCCESS


def test_pycudas_source_has_all_that_is_simulated():
    (archive,) = pip(CACHE / "pycuda-2026.1", "download", "pycuda==2026.1", "--no-binary", "pycuda", "--dest").iterdir()
    with tarfile.open(archive) as files:
        wrapper, header = (
            files.extractfile(f"pycuda-2026.1/src/{name}").read().decode()
            for name in ("wrapper/wrap_cudadrv.cpp", "cpp/cuda.hpp")
        )
    ours = dict(surface(driver))
    assert len(ours) > 25 and "DECLARE_EXC(Error," in wrapper
    for name, parameters in ours.items():
        owner, _, member = name.rpartition(".")
        scope = re.search(rf'\("{owner}"[^;]*;', wrapper)[0] if owner else wrapper
        found = re.search(rf'\("{member}"[,)][^;\n]*(\n[^;.\n]*)*|DEF_SIMPLE_\w+\({member}\)', scope)
        assert found, name
        if parameters is None:
            continue
        named = re.findall(r'(?<!=)"(\w+)"(\)=)?', found[0])[1:]
        if named := [(word, default) for word, default in named if word != "self"]:
            assert [word for word, _ in named[: len(parameters)]] == parameters, name
            assert all(default for _, default in named[len(parameters) :]), name
        else:
            # A method may be a free function that takes its object first.
            declared = re.findall(rf"\w [*&]?(?:{member}\(|{owner.lower()}_{member}\([^,)]*)([^()]*)\)", header)
            assert len(parameters) in [len(list(filter(None, one.split(",")))) for one in declared or [""]], name
