"""The CPU backend, and the reference that TensorRT is checked against."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, Self
from weakref import WeakSet, WeakValueDictionary

from headrace.pipeline.cores import cpu_count
from headrace.pipeline.engines.chain import Chain
from headrace.pipeline.engines.engine import EngineError, NodeFailed
from headrace.pipeline.engines.model import Model
from headrace.pipeline.engines.onnx_model import OnnxModel
from headrace.pipeline.engines.pieces import Piece
from headrace.pipeline.engines.sessions import ONNX_RUNTIME_ERRORS, open_session
from headrace.schemas.columns import Array
from headrace.schemas.timings import OpTiming

# On a CPU a piece is fastest while its tensors stay in cache.
_PIECE_POSITIONS = 512
_PIECE_BYTES = 4 << 20
# Rows as large as a photo gain nothing from company, and alone they share the cores out evenly.
_LARGE_ROW_BYTES = 512 << 10
# A session's threads are fixed, so spreading a lone piece takes a second copy of the model. A smaller model gains
# nothing from that, and a larger one would cost too much memory.
_SPREAD_MODEL_BYTES = range(4 << 20, 128 << 20)
_LONE_THREADS = 4


class OnnxRuntime:
    def __init__(self, lone_threads: int = _LONE_THREADS) -> None:
        self._lone_threads = lone_threads
        # Sessions and pools last as long as what uses them.
        self._sessions: WeakValueDictionary[tuple[Model, int], Any] = WeakValueDictionary()
        self._pools: WeakSet[ThreadPoolExecutor] = WeakSet()
        self._busy: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pool in list(self._pools):
            pool.shutdown()

    def load(self, chain: Chain) -> "CpuProgram":
        # A pool for each chain, so that a quick model's pieces don't queue behind a slow one's.
        self._pools.add(pool := ThreadPoolExecutor(cpu_count(), "onnxruntime"))
        models = [call.model for call in chain.calls]
        return CpuProgram(chain, [(self.session(one), self.session(one, True)) for one in models], pool, self._busy)

    def session(self, model: Model, is_lone: bool = False) -> Any:
        if not isinstance(model, OnnxModel):
            raise EngineError(f'model "{model.name}" is a TensorRT plan, which ONNX Runtime can\'t run')
        spreads = is_lone and model.size in _SPREAD_MODEL_BYTES
        threads = model.spec.threads or (min(self._lone_threads, cpu_count()) if spreads else 1)
        if (session := self._sessions.get((model, threads))) is None:
            try:
                self._sessions[model, threads] = session = open_session(model.content, threads, model.folder)
            except ONNX_RUNTIME_ERRORS as error:
                raise EngineError(f'ONNX Runtime can\'t load model "{model.name}": {error}') from None
        return session


class CpuProgram:
    """Also its own runner: a session serves any number of threads."""

    slack = 12

    def __init__(self, chain: Chain, sessions: list[tuple[Any, Any]], pool: ThreadPoolExecutor, busy: set[int]) -> None:
        """Each call has a usual session, and one for a lone piece. `busy` holds the threads that are in any `run`."""
        self.chain = chain
        self._busy = busy
        self._pool = pool
        self._runs = {call: (own, list(chain.needed[call])) for call, own in zip(chain.calls, sessions, strict=True)}

    def capacity(self, length: int) -> tuple[int, int]:
        if not length and self.chain.row_bytes > _LARGE_ROW_BYTES:
            return 1, length
        length = max(length, self.chain.shortest_piece)
        rows = _PIECE_POSITIONS // length if length else _PIECE_BYTES // self.chain.row_bytes
        return max(1, min(rows, self.chain.max_rows or rows)), length

    def open(self, stack: ExitStack) -> Self:
        return self

    def run(self, pieces: Sequence[Piece]) -> list[OpTiming]:
        timings: list[OpTiming] = []
        self._busy.add(thread := threading.get_ident())
        try:
            # Pieces side by side, one a core, beat one piece spread over all the cores.
            run = partial(self._run_piece, len(pieces) == len(self._busy) == 1)
            for piece, (outputs, ops) in zip(pieces, (self._pool.map if pieces[1:] else map)(run, pieces), strict=True):
                for ref, array in outputs.items():
                    piece.store(ref, array)
                timings += ops
        finally:
            self._busy.discard(thread)
        return timings

    def _run_piece(self, is_lone: bool, piece: Piece) -> tuple[dict[str, Array], list[OpTiming]]:
        tensors, timings = {ref: piece.gather(ref) for ref in piece.inputs}, []
        for call in piece.calls:
            (sessions, names), start = self._runs[call], time.time_ns()
            try:
                arrays = sessions[is_lone].run(names, {name: tensors[ref] for name, ref in call.reads.items()})
            except ONNX_RUNTIME_ERRORS as error:
                raise NodeFailed(call.node, str(error)) from None
            timings.append(piece.timing(call, piece.count, start, time.time_ns()))
            tensors.update(zip(map(call.writes.__getitem__, names), arrays, strict=True))
        return {ref: tensors[ref] for ref in piece.wanted}, timings
