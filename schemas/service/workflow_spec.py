"""The `workflows` section of a service file."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from headrace.schemas.columns import NUMERIC_DTYPES, ColumnType
from headrace.schemas.errors import suggest
from headrace.schemas.service.section import Count, Name, Names, Section

_DTYPES = ("str", "bytes", *NUMERIC_DTYPES)

#: One `NODE.OUTPUT`, or several of which each row takes the first that ran.
Refs: TypeAlias = str | list[str]


def listed(refs: Refs) -> Sequence[str]:
    return [refs] if isinstance(refs, str) else refs


def _dtype(value: str) -> str:
    if value not in _DTYPES:
        raise ValueError(f'unknown type "{value}"; {suggest(value, _DTYPES)}')
    return value


def _size(value: object) -> object:
    if not str(value).lstrip("-").isdecimal():
        raise ValueError("expected a size, or -1 for a length that varies")
    return value


def _refs(value: object) -> object:
    if not (isinstance(value, str) or (isinstance(value, list) and {type(ref) for ref in value} == {str})):
        raise ValueError("expected NODE.OUTPUT, or a list of them")
    return value


def _edges(value: object) -> object:
    if not value or not isinstance(value, str | dict):
        raise ValueError("expected a node's name, or a mapping such as {x: NODE.OUTPUT}")
    return {name: _refs(refs) for name, refs in value.items()} if isinstance(value, dict) else value


def _field(name: str) -> str:
    if re.search(r'["\\\x00-\x1f]', name):
        raise ValueError("a name may hold no quote, backslash or control character")
    return name


FieldName = Annotated[str, AfterValidator(_field)]
Edges = Annotated[dict[str, Refs] | str, BeforeValidator(_edges)]


class InputSpec(Section):
    dtype: Annotated[str, AfterValidator(_dtype)]
    """str, bytes or a numpy dtype name."""
    shape: tuple[Annotated[int, BeforeValidator(_size, int), Field(ge=-1)], ...] = ()
    """One row's shape, with -1 for at most one length that varies."""
    shared: bool = False
    """Sent once for all the rows of a request."""

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.shape.count(-1) > 1 or 0 in self.shape:
            raise ValueError("a shape holds positive sizes and at most one -1")
        if self.dtype not in NUMERIC_DTYPES and len(self.shape) > (self.dtype == "str"):
            raise ValueError("bytes takes no shape, and str at most one size")
        return self

    @property
    def type(self) -> ColumnType:
        return ColumnType(self.dtype, self.shape)


def _input(value: object) -> object:
    return {"dtype": value} if isinstance(value, str) else value


class NodeSpec(Section):
    op: str
    """A built-in op, or one that a plugin or an installed package registers."""
    reads: Edges = {}
    """{INPUT: NODE.OUTPUT}, or one node whose outputs are matched by name."""
    mutates: Edges = {}
    """As reads, but the op may write into these columns, and the nodes that follow it see that."""
    when: str | None = None
    """NODE.OUTPUT: the node, and all that follow it, run only on the rows where this is true."""
    after: Names = ()
    """Nodes that it follows although it reads nothing of theirs."""
    timeout_ms: Count | None = None
    """For an async op: how long one call may take."""
    config: dict[str, Any] = {}
    """The op's options."""

    @model_validator(mode="after")
    def _check_edges(self) -> Self:
        if not (self.reads or self.mutates):
            raise ValueError('"reads" is required')
        return self


class WorkflowSpec(Section):
    inputs: dict[FieldName, Annotated[InputSpec, BeforeValidator(_input, str | InputSpec)]] = Field(min_length=1)
    """What one row of a request holds."""
    nodes: dict[Name, NodeSpec] = Field(min_length=1)
    outputs: dict[FieldName, Annotated[Refs, BeforeValidator(_refs)]] = Field(min_length=1)
    """{NAME: NODE.OUTPUT}, or a list of sources of which each row takes the first that ran."""
    parallel: bool = True
    """false runs the nodes of a batch one after another."""
