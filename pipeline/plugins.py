"""The ops that a service can use: built in, registered by the program, or from its plugins."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from typing import Any

import headrace.pipeline.ops  # noqa: F401  (registers the built-in ops)
from headrace.pipeline.op import REGISTRY, Op
from headrace.schemas.service import Service

_FILE_MODULE = "headrace_plugin_"


def load_ops(service: Service) -> dict[str, type[Op[Any]]]:
    """Ops from plugin files belong to their service, so two services may use one name."""
    own = []
    for index, plugin in enumerate(service.file.plugins):
        try:
            own.append(_import(plugin, service.source.folder))
        except Exception as error:
            raise service.source.error(("plugins", index), f'plugin "{plugin}": {describe(error)}') from error
    ops: dict[str, type[Op[Any]]] = {}
    for module, registered in REGISTRY.items():
        if module.startswith(_FILE_MODULE) and module not in own:
            continue
        for name in registered.keys() & ops.keys():
            twins = f"{ops[name].__qualname__} and {registered[name].__qualname__}"
            raise service.source.error(("plugins",), f'{twins} are both registered as "{name}"; rename one')
        ops |= registered
    return ops


def describe(error: BaseException) -> str:
    """An exception from a user's code in one line, with the place that raised it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _is_users(filename: str) -> bool:
    return not filename.startswith(("<", sys.prefix, sys.base_prefix, str(Path(__file__).parents[1])))


def _import(plugin: str, folder: Path) -> str:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    if not plugin.endswith(".py"):
        return importlib.import_module(plugin).__name__
    path = folder / plugin
    name = _FILE_MODULE + hashlib.sha256(bytes(path)).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    REGISTRY.pop(name, None)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return name
