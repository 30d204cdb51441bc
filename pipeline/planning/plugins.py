"""The ops that a service can use: built in, registered by the program, from its plugins, or installed."""

import hashlib
import importlib
import importlib.util
import re
import sys
import traceback
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import headrace.pipeline.ops  # noqa: F401  (registers the built-in ops)
from headrace.pipeline.op import REGISTRY, Op, register
from headrace.schemas.service.service import Service

_ENTRY_POINTS = "headrace.ops"
_FILE_MODULE = "headrace_plugin_"


def load_ops(service: Service) -> dict[str, type[Op[Any]]]:
    """Ops from plugin files belong to their service, so two services may use one name."""
    own = []
    for index, plugin in enumerate(service.file.plugins):
        try:
            own.append(_import(plugin, service.source.folder))
        except Exception as error:
            raise service.source.error(("plugins", index), f'plugin "{plugin}": {describe(error)}') from error
    ops = _visible(service, own)
    unknown = {node.op for workflow in service.file.workflows.values() for node in workflow.nodes.values()} - ops.keys()
    for entry in entry_points(group=_ENTRY_POINTS) if unknown else ():
        if entry.name in unknown:
            try:
                if isinstance(loaded := entry.load(), type):
                    register(entry.name)(loaded)
            except Exception as error:
                raise service.source.error((), f'the installed op "{entry.name}": {describe(error)}') from error
    return _visible(service, own) if unknown else ops


def _visible(service: Service, own: list[str]) -> dict[str, type[Op[Any]]]:
    """A user's op hides a built-in one of its name."""
    built_in: dict[str, type[Op[Any]]] = {}
    users: dict[str, type[Op[Any]]] = {}
    for module, registered in REGISTRY.items():
        for name, op in registered.items() if module in own or not module.startswith(_FILE_MODULE) else ():
            if (twin := (built_in if op.is_built_in() else users).setdefault(name, op)) is not op:
                twins = f"{twin.__module__}.{twin.__qualname__} and {op.__module__}.{op.__qualname__}"
                twins = re.sub(rf"{_FILE_MODULE}\w+\.", "", twins)
                raise service.source.error(("plugins",), f'{twins} are both registered as "{name}"; rename one')
    return built_in | users


def describe(error: BaseException) -> str:
    """An exception from a user's code in one line, with the place that raised it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _is_users(filename: str) -> bool:
    return not filename.startswith(("<", sys.prefix, sys.base_prefix, str(Path(__file__).parents[2])))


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
