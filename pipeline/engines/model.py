"""A model: an ONNX graph, or a TensorRT plan."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from headrace.pipeline.engines.verdict import Feeding, Output
from headrace.schemas.columns import Array, ColumnType
from headrace.schemas.service.service_file import ModelSpec

#: From inputs to outputs, by their names. Raises `ValueError` where the model fails.
Run: TypeAlias = Callable[[Mapping[str, Array]], dict[str, Array]]


@dataclass(frozen=True)
class Port:
    """A tensor as a model declares it. A dimension that varies has a name, or is None."""

    dtype: str
    shape: tuple[int | str | None, ...]

    def __str__(self) -> str:
        return str(ColumnType(self.dtype, self.row_shape))

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(size if isinstance(size, int) else -1 for size in self.shape[1:])


class Model:
    name: str
    #: Empty for the graph of a tensor op.
    version: str
    spec: ModelSpec
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    max_length: int | None
    #: Why TensorRT can't run it, where that is plain from its file.
    needs_cpu: str | None = None
    #: Its outputs that are not tensors.
    unreadable: Collection[str] = ()
    #: The texts that it knows, as categories or as words.
    words: Sequence[str] = ()
    #: It always runs at least this many rows, whatever they hold.
    least_rows = 1
    #: At most how many positions of its input make one of its output.
    stride = 1
    #: It may index tables that can't be found.
    hides_tables = True
    #: How far rounding alone may move a row's answer, as a relative error.
    noise = 2e-4

    @property
    def digest(self) -> str:
        """Of the graph and all its weights."""
        raise NotImplementedError

    def open(self) -> Run:
        """For examining it, and not for serving."""
        raise NotImplementedError

    def rewritten(self, feeding: Feeding, outputs: Mapping[str, Output]) -> "Model":
        """With rows first in its inputs and in these outputs. Raises `ValueError` if it can't be."""
        raise NotImplementedError

    def nearest_length(self, length: int) -> int:
        """Of those that it was built for."""
        return length
