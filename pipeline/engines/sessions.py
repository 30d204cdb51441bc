"""ONNX Runtime sessions, set up to share a machine with the rest of the worker."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as states

from headrace.pipeline.cores import cpu_count
from headrace.pipeline.engines.model import Run
from headrace.schemas.columns import Array
from headrace.schemas.errors import HeadraceError

#: ONNX Runtime's exceptions share no base class but `Exception`.
ONNX_RUNTIME_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(kind for kind in vars(states).values() if isinstance(kind, type) and issubclass(kind, Exception)),
)


def open_session(content: Path | bytes, threads: int, folder: Path | None = None, as_written: bool = False) -> Any:
    """`folder` has the weight files that a serialised graph names. `as_written` keeps its nodes and their order."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its own log would quote requests' values. Errors still arrive as exceptions.
    options.log_severity_level = 4
    # It keeps a memory pattern for every shape that it has seen.
    options.enable_mem_pattern = False
    # Idle threads would spin on cores that the event loop and other batches need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_cpu_mem_arena = False
    if folder and isinstance(content, bytes):
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def open_reference(
    content: Path | bytes, folder: Path | None = None, threads: int | None = None, as_written: bool = False
) -> Run:
    """Raises `ValueError` if it can't be loaded."""
    try:
        session = open_session(content, threads or cpu_count(), folder, as_written)
    except ONNX_RUNTIME_ERRORS as error:
        raise ValueError(f"ONNX Runtime can't load it: {error}") from None
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Mapping[str, Array]) -> dict[str, Array]:
        try:
            return dict(zip(names, session.run(names, dict(inputs)), strict=True))
        except ONNX_RUNTIME_ERRORS as error:
            # That says nothing about the model, so it must not become part of its verdict.
            if re.search(r"bad_alloc|allocate memory", str(error)):
                raise HeadraceError(f"there is too little memory to examine a model: {error}") from None
            raise ValueError(str(error).strip()) from None

    return run
