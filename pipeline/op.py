"""What an op is, and what it is handed."""

import inspect
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, ClassVar, Generic, Literal, TypeAlias, get_args, get_origin

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import TypeVar

from headrace.pipeline.engines.model import Model
from headrace.pipeline.resources import Resources
from headrace.schemas.columns import Column, Columns, ColumnType, read_only
from headrace.schemas.errors import Failure

ConfigT = TypeVar("ConfigT", default=None)
OpT = TypeVar("OpT", bound="Op[Any]")

#: Columns' types by name, with None for one that is not known until it is made.
Types: TypeAlias = Mapping[str, ColumnType | None]


class Batch(Mapping[str, Column]):
    """The read-only columns that a node reads, by the names in its `reads`."""

    def __init__(self, columns: Columns, rows: int, node: str = "") -> None:
        self.rows = rows
        self.rejected: dict[int, Failure] = {}
        self.marks: dict[str, int] = {}
        self.counts: dict[str, int] = {}
        self._columns = {name: read_only(column) for name, column in columns.items()}
        self._node = node

    def __getitem__(self, name: str) -> Column:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def reject(self, where: ArrayLike, message: str, code: Literal["bad_request", "too_large"] = "bad_request") -> None:
        """Fail the rows where `where` is true. The op still returns a value, any value, for them."""
        if code not in ("bad_request", "too_large"):
            raise ValueError(f'reject takes the code "bad_request" or "too_large", not {code!r}')
        mask = np.asarray(where)
        if mask.dtype != bool or mask.shape != (self.rows,):
            raise ValueError(f"reject takes one boolean for each of the {self.rows} rows")
        for row in np.flatnonzero(mask).tolist():
            self.rejected.setdefault(row, Failure(code, str(message), self._node))

    def mark(self, tag: str) -> None:
        """Note the present time under `tag` in this run's timings."""
        self.marks[str(tag)] = time.time_ns()

    def count(self, name: str, amount: int = 1) -> None:
        """Add to a counter in this run's timings."""
        self.counts[str(name)] = self.counts.get(str(name), 0) + int(amount)


class Op(Generic[ConfigT]):
    """One step of a workflow. Each executor thread has its own instance."""

    #: The names that `reads` must supply. None takes whatever it names.
    inputs: ClassVar[Sequence[str] | None] = None
    outputs: ClassVar[Sequence[str]] = ("y",)
    config_type: ClassVar[Any] = None
    config: ConfigT

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in cls.__dict__.get("__orig_bases__", ()):
            if issubclass(get_origin(base) or base, Op) and get_args(base):
                config = get_args(base)[0]
                cls.config_type = None if config is type(None) or isinstance(config, TypeVar) else config

    def input_names(self, resources: Resources) -> Sequence[str] | None:
        """Override where the names depend on the config."""
        return self.inputs

    def output_types(self, inputs: Types, resources: Resources) -> Types:
        """Override to have types checked at start. Raise `ValueError` to refuse the inputs."""
        return dict.fromkeys(self.outputs)

    def setup(self, resources: Resources) -> None:
        """Called on the executor thread, before its first batch."""

    def teardown(self) -> None:
        """Called on the executor thread, after its last batch."""

    def process(self, batch: Batch) -> Columns:
        """Return each of `outputs`, with one value for each row."""
        raise NotImplementedError


class EngineOp(Op[ConfigT]):
    """An op that is an ONNX graph. The executor runs it on an engine, and never calls `process`."""

    #: Each position along a varying length is computed alone, so padding needs no mask.
    per_position: ClassVar[bool] = False

    def model(self, inputs: Types, resources: Resources) -> Model | None:
        """The graph for these inputs, or None if that depends on a type that is not known yet."""
        raise NotImplementedError


#: Ops by the module that defines them, then by name.
REGISTRY: dict[str, dict[str, type[Op[Any]]]] = {}


def register(name: str) -> Callable[[type[OpT]], type[OpT]]:
    """Make an op class available to service files as `op: NAME`."""
    if not isinstance(name, str):
        raise TypeError('register takes the name of the op: write @register("name")')

    def add(op: type[OpT]) -> type[OpT]:
        if not issubclass(op, Op):
            raise TypeError(f"{op.__name__} must be a subclass of Op")
        if isinstance(op.outputs, str) or isinstance(op.inputs, str):
            raise TypeError(f'{op.__name__}: inputs and outputs are tuples of names, such as ("y",)')
        if not issubclass(op, EngineOp) and (op.process is Op.process or inspect.iscoroutinefunction(op.process)):
            raise TypeError(f"{op.__name__} needs a plain method process(self, batch)")
        if op.config_type is not None and not (is_dataclass(op.config_type) or hasattr(op.config_type, "model_fields")):
            raise TypeError(f"{op.config_type.__name__}, the config of {op.__name__}, needs @dataclass")
        ops = REGISTRY.setdefault(op.__module__, {})
        if ops.get(name, op).__qualname__ != op.__qualname__:
            raise TypeError(f'the op "{name}" is already registered, as {ops[name].__qualname__}')
        ops[name] = op
        return op

    return add
