"""The interface that both stores implement."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Protocol, TypeAlias

import msgspec

from headrace.pipeline.tables.format import Info
from headrace.schemas.errors import RetryLater

#: Keys, and their values.
Chunk: TypeAlias = tuple[Sequence[bytes], Sequence[bytes]]


class StoreDown(RetryLater):
    """The store is out of reach, or has lost data. That never reads as keys that are missing."""


class Reader(Protocol):
    """One version, for any number of threads."""

    #: None for plain data, which Headrace did not load.
    info: Info | None

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """Raises `StoreDown`."""

    def size(self) -> int:
        """The bytes that it takes in its store."""

    def close(self) -> None: ...


class Store(Protocol):
    """Its methods raise `StoreDown`, and `ValueError` for a mistake."""

    def versions(self) -> Sequence[Hashable]:
        """Best first. Each changes when what it stands for does."""

    def open(self, version: Hashable) -> Reader: ...

    def load(self, info: Info, chunks: Iterable[Chunk], keeps: Callable[[int], bool]) -> Info:
        """Write a new version, which goes live whole or not at all. It sets the count, and a version of 0.

        The version before it stays, and any older one whose number `keeps` asks for.
        """

    def close(self) -> None: ...


def numbered(info: Info, highest: int) -> Info:
    if 0 < info.version <= highest:
        raise ValueError(f"it already has version {highest}, and a new one must be higher")
    return msgspec.structs.replace(info, version=info.version or highest + 1)


def require_distinct(written: int, stored: int) -> None:
    if stored != written:
        raise ValueError(f"{written:,} rows gave {stored:,} ids: some id is repeated, or the store lost data meanwhile")
