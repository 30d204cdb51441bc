"""Which requests get OpenTelemetry spans."""

from collections.abc import Callable
from itertools import compress, count
from operator import attrgetter
from typing import TypeAlias

from headrace.worker.monitoring.delivered import Delivered

_HEADERS = attrgetter("headers")
# A traceparent is VERSION-TRACE-PARENT-FLAGS, and the lowest bit of its flags says that it is sampled.
_FLAG = slice(54, 55)
_SAMPLED = frozenset(bytes([digit]) for digit in b"13579bdf")

#: Makes the spans of the request at one place in a run, and returns how many.
Emit: TypeAlias = Callable[[Delivered, int], int]


class Spans:
    """Spends at most `rate` spans a second, and looks at no request while it has none to spend."""

    def __init__(self, emit: Emit, rate: float) -> None:
        self._emit = emit
        self._rate = self._allowance = rate
        self._filled_ns = 0

    def delivered(self, delivered: Delivered) -> None:
        earned = max(delivered.stored_ns - self._filled_ns, 0) / 1e9 * self._rate
        self._allowance, self._filled_ns = min(self._allowance + earned, self._rate), delivered.stored_ns
        records = delivered.run.records
        for at in compress(count(), map(_HEADERS, records)) if self._allowance > 0 else ():
            for name, value in records[at].headers:
                if value and value[_FLAG] in _SAMPLED and name.lower() == "traceparent":
                    self._allowance -= self._emit(delivered, at) or 1
                    if self._allowance <= 0:
                        return
                    break
