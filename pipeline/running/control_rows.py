"""Telling a request's own failure from that of something shared, by rerunning what has passed before."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from headrace.schemas.errors import RetryLater

Row = TypeVar("Row")

_KEPT = 3
_REFRESH_S = 1
_NEIGHBOURS = 3


class NoControlRow(RetryLater):
    """Nothing passes, so nobody can be blamed yet."""


class ControlRows(Generic[Row]):
    """A row that fails alone is at fault if a control row then passes, and the row fails again after that."""

    def __init__(self, subject: str, allowance: int = 100) -> None:
        """`allowance` is how many requests may be blamed before any has passed."""
        self._allowance = allowance
        self._subject = subject
        self._passed: deque[Row] = deque(maxlen=_KEPT)
        self._refresh_at = 0.0
        self._failures = 0.0

    def passed(self, row: Callable[[], Row]) -> None:
        if (now := time.monotonic()) >= self._refresh_at:
            self._refresh_at = now + _REFRESH_S
            self._passed.appendleft(row())

    def call(self, rows: int, neighbour: Callable[[int], Row], weight: float = 1) -> Iterator[Row]:
        """Try these until one passes, and then stop. Rows of the batch come last, as an old row may have gone stale.

        Raises `NoControlRow` where none passes, unless nothing ever has and few have failed. `weight` is how many
        requests this failure counts as.
        """
        known = list(self._passed)
        yield from known
        self._refresh_at = 0
        yield from map(neighbour, random.sample(range(rows), min(rows, _NEIGHBOURS)) if rows > 1 else ())
        if known:
            raise NoControlRow(f"{self._subject} fails on requests that it passed before")
        self._failures += weight
        if weight and self._failures > self._allowance:
            raise NoControlRow(f"{self._subject} has failed on every request so far")
