"""The interface that every backend implements."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Protocol

from headrace.pipeline.engines.chain import Chain
from headrace.pipeline.engines.pieces import Piece
from headrace.schemas.errors import HeadraceError
from headrace.schemas.timings import OpTiming


class EngineError(HeadraceError):
    """An engine can't be built or loaded, or gives wrong answers."""


class DeviceFault(HeadraceError):
    """The GPU failed. That is no row's fault, and only a new process cures it."""


class NodeFailed(Exception):
    """An engine refused a piece."""

    def __init__(self, node: str, message: str) -> None:
        super().__init__(f'node "{node}": {message}')
        self.node = node
        self.message = message


class Runner(Protocol):
    """A program on one thread."""

    def run(self, pieces: Sequence[Piece]) -> list[OpTiming]:
        """Run each piece through the chain, and store its outputs in it."""


class Program(Protocol):
    """A chain, loaded once a process."""

    chain: Chain
    #: The padded positions that cost as much as one more piece.
    slack: int

    def capacity(self, length: int) -> tuple[int, int]:
        """For a piece whose longest row has this length: the most rows, and the length to run them at."""

    def open(self, stack: ExitStack) -> Runner:
        """A warm runner for the calling thread, released when `stack` closes."""


class Backend(Protocol):
    def load(self, chain: Chain) -> Program:
        """Raises `EngineError`."""
