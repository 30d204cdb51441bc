"""What an op is, and what it is handed."""

import inspect
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, ClassVar, Generic, Literal, TypeAlias, get_args, get_origin

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import TypeVar

from headrace.pipeline.engines.chain import Bounds
from headrace.pipeline.engines.model import Model
from headrace.pipeline.engines.verdict import Side
from headrace.pipeline.versions.resources import Resources
from headrace.schemas.columns import Column, Columns, ColumnType, Ragged, copy, read_only
from headrace.schemas.errors import Code, Failure

ConfigT = TypeVar("ConfigT", default=None)
OpT = TypeVar("OpT", bound="Op[Any]")

#: Columns' types by name, with None for one that is not known until it is made.
Types: TypeAlias = Mapping[str, ColumnType | None]


class Batch(Mapping[str, Column]):
    """A node's columns, by the names in its `reads` and `mutates`. Only the latter can be written."""

    def __init__(self, columns: Columns, rows: int, node: str = "", mutates: Sequence[str] = ()) -> None:
        self.rows = rows
        self.rejected: dict[int, Failure] = {}
        self.marks: dict[str, int] = {}
        self.counts: dict[str, int] = {}
        self._columns = {name: read_only(column) for name, column in columns.items()}
        for name in mutates:
            # A failed attempt must leave the column as it was, for the next.
            self._columns[name] = own = copy(columns[name])
            if isinstance(own, Ragged):
                self._columns[name] = Ragged(own.values, read_only(own.offsets), own.axis)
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
            self.fail(row, code, str(message))

    def fail(self, row: int, code: Code, message: str) -> None:
        """For the built-in ops: one row, with any code."""
        self.rejected.setdefault(row, Failure(code, message, self._node))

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
    #: Further names that it may supply.
    optional_inputs: ClassVar[Sequence[str]] = ()
    outputs: ClassVar[Sequence[str]] = ("y",)
    #: Those of them that `reads: NODE` passes on only to an op that names them.
    optional_outputs: ClassVar[Sequence[str]] = ()
    #: For an async op, the default of its node's `timeout_ms`.
    timeout_ms: ClassVar[int] = 10_000
    config_type: ClassVar[Any] = None
    config: ConfigT
    #: What its node reads, where that is known at the start.
    input_types: Types
    #: The one thing that a node's instances share.
    common: dict[str, Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in cls.__dict__.get("__orig_bases__", ()):
            if issubclass(get_origin(base) or base, Op) and get_args(base):
                config = get_args(base)[0]
                cls.config_type = None if config is type(None) or isinstance(config, TypeVar) else config

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("headrace.pipeline.ops.")

    def input_names(self, resources: Resources) -> Sequence[str] | None:
        """Override where the names depend on the config."""
        return self.inputs

    def output_types(self, inputs: Types, resources: Resources) -> Types:
        """Override to have types checked at start. Raise `ValueError` to refuse the inputs."""
        return dict.fromkeys(self.outputs)

    def withheld(self) -> Mapping[str, str]:
        """After `output_types`: the outputs that it left out, each with the reason."""
        return {}

    def setup(self, resources: Resources) -> Awaitable[None] | None:
        """Called on the executor thread, before its first batch. It may be async where `process` is."""

    def teardown(self) -> Awaitable[None] | None:
        """Called on the executor thread, after its last batch."""

    def process(self, batch: Batch) -> Columns | Awaitable[Columns]:
        """Return each of `outputs`, with one value for each row."""
        raise NotImplementedError

    def summarize(self, outputs: Columns) -> object:
        """Override to tell a traced request more than shapes and types. `outputs` hold only that request's rows."""


class EngineOp(Op[ConfigT]):
    """An op that is an ONNX graph. The executor runs it on an engine, and never calls `process`."""

    #: No position along a varying length depends on another, so padding needs no mask.
    per_position: ClassVar[bool] = False
    #: Where padding may then be.
    pad_sides: ClassVar[tuple[Side, ...]] = ("right", "left")
    #: Outputs that near ties decide, so that two backends may rightly differ on them.
    tied: ClassVar[Sequence[str]] = ()
    #: Its output is larger than its input, so it runs where the model that reads it does.
    widens: ClassVar[bool] = False

    def ports(self, names: Iterable[str]) -> Mapping[str, str]:
        """The node's input for each of the graph's."""
        return {name: name for name in names}

    def bounds(self, model: Model, takes: Mapping[str, ColumnType]) -> Mapping[str, Bounds]:
        """By the graph's names, the inputs for which it has a right answer only within bounds."""
        return {}

    def model(self, inputs: Types, resources: Resources) -> Model | None:
        """The graph for these inputs, or None if that depends on a type that is not known yet."""
        raise NotImplementedError


def require_type(inputs: Types, name: str, dtype: str) -> None:
    """Where the input is given, and its type known."""
    if (kind := inputs.get(name)) and (kind.dtype, kind.shape) != (dtype, ()):
        raise ValueError(f'"{name}" must be {dtype}, but is {kind}')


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
        if not issubclass(op, EngineOp) and op.process is Op.process:
            raise TypeError(f"{op.__name__} needs a method process(self, batch)")
        if any(map(inspect.iscoroutinefunction, (op.setup, op.teardown))) > inspect.iscoroutinefunction(op.process):
            raise TypeError(f"{op.__name__}: setup and teardown may be async only where process is")
        if op.config_type is not None and not (is_dataclass(op.config_type) or hasattr(op.config_type, "model_fields")):
            raise TypeError(f"{op.config_type.__name__}, the config of {op.__name__}, needs @dataclass")
        ops = REGISTRY.setdefault(op.__module__, {})
        if ops.get(name, op).__qualname__ != op.__qualname__:
            raise TypeError(f'the op "{name}" is already registered, as {ops[name].__qualname__}')
        ops[name] = op
        return op

    return add
