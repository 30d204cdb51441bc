"""A request, and a batch of them as columns."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from headrace.schemas.columns import Column, Indices, take
from headrace.schemas.errors import Failure

MAX_ID_CHARACTERS = 1024
#: What msgspec raises. RecursionError is its answer to deep nesting, and TypeError to a key that can't be hashed.
UNDECODABLE = (msgspec.DecodeError, UnicodeError, RecursionError, TypeError, OverflowError, MemoryError)

Id = Annotated[str, msgspec.Meta(max_length=MAX_ID_CHARACTERS)]
Headers: TypeAlias = list[tuple[str, bytes | None]]
#: What a record's key and headers give: the request's id, and the model that it asks for.
Label: TypeAlias = tuple[str | None, str | None]
#: Gives the ids of the requests at these indices, for those that have none.
DefaultIds: TypeAlias = Callable[[Sequence[int]], list[str]]

_JSON_START = re.compile(rb"[ \t\r\n]*\{")


class Request(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    inputs: Any
    id: Id | None = None
    rows: Annotated[int, msgspec.Meta(ge=1)] | None = None
    outputs: list[str] | None = None
    deadline: float | None = None
    trace: bool | None = None
    variant: str | None = None
    workflow: Any = None
    reply_to: str | None = None


@dataclass
class Messages:
    """Raw requests: a batch, or some of one, that is not yet decoded."""

    values: Sequence[bytes | None]
    default_ids: DefaultIds
    #: What deadlines are held against. With minus infinity, none has passed.
    now_ms: float
    #: By index, the requests that are to fail without running.
    refused: Mapping[int, Failure] = field(default_factory=dict)
    labels: Sequence[Label] = ()
    #: When the oldest request of its batch was fetched.
    fetched_ns: int = 0
    #: Each one's place in that batch, rising.
    places: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.places = self.places or range(len(self.values))

    def take(self, some: Indices | range) -> "Messages":
        def pick(column: Sequence[Any]) -> Any:
            return column[some.start : some.stop] if isinstance(some, range) else column and take(column, some)

        def default_ids(wanted: Sequence[int]) -> list[str]:
            return self.default_ids([own[at] for at in wanted])

        own = some if isinstance(some, range) else some.tolist()
        refused = {at: self.refused[old] for at, old in enumerate(own) if old in self.refused} if self.refused else {}
        rest = (pick(self.labels), self.fetched_ns, pick(self.places))
        return Messages(pick(self.values), default_ids, self.now_ms, refused, *rest)

    def alone(self, at: int) -> "Messages":
        """One of them, holding on to nothing else of its batch."""
        refused = {0: self.refused[at]} if at in self.refused else {}
        return Messages(
            [self.values[at]], lambda wanted: [""] * len(wanted), self.now_ms, refused, self.labels[at : at + 1]
        )


@dataclass
class Requests:
    """A batch of decoded messages. Everything but `columns` is indexed by message."""

    ids: list[str]
    json: list[bool]
    failures: dict[int, Failure] = field(default_factory=dict)
    #: The requests whose result has a form of its own: those with `rows`, `outputs` or `trace`.
    shaped: dict[int, Request] = field(default_factory=dict)
    reply_to: dict[int, str] = field(default_factory=dict)
    #: What each result repeats of its request, in the codecs that do.
    echoes: list[Any] = field(default_factory=list)
    #: The events that get no result, and those that get a tombstone. They have no rows.
    skipped: list[int] = field(default_factory=list)
    tombstones: list[int] = field(default_factory=list)
    #: The outputs that all of them want, unless that is every one.
    outputs: frozenset[str] | None = None
    columns: dict[str, Column] = field(default_factory=dict)
    #: For each row of `columns`, its message. Failed messages have no rows.
    owners: Indices = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def rowless(self) -> int:
        return len(self.failures) + len(self.skipped) + len(self.tombstones)


def is_json(value: bytes | None) -> bool:
    return bool(value and _JSON_START.match(value))
