"""Which requests get OpenTelemetry spans. OpenTelemetry itself is imported only where it is asked for."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import compress, count
from operator import attrgetter
from typing import TypeAlias

from headrace.schemas.errors import ServiceError
from headrace.schemas.service import Service
from headrace.worker.monitoring.delivered import Passage

_RATE = "HEADRACE_SPANS_PER_SECOND"
_DEFAULT_RATE = 200
_HEADERS = attrgetter("headers")
# A traceparent is VERSION-TRACE-PARENT-FLAGS, and the lowest bit of its flags says that it is sampled.
_FLAG = slice(54, 55)
_SAMPLED = frozenset(bytes([digit]) for digit in b"13579bdf")
_TURN_OFF = "or set OTEL_TRACES_EXPORTER=none"

#: Makes the spans of the request at one place in a run, and returns how many.
Emit: TypeAlias = Callable[[Passage, int], int]


class Spans:
    """Spends at most `rate` spans a second, and looks at no request while it has none to spend."""

    def __init__(self, emit: Emit, rate: float) -> None:
        self._emit = emit
        self._rate = self._allowance = rate
        self._filled_ns = 0

    def delivered(self, passage: Passage) -> None:
        earned = max(passage.stored_ns - self._filled_ns, 0) / 1e9 * self._rate
        self._allowance, self._filled_ns = min(self._allowance + earned, self._rate), passage.stored_ns
        records = passage.run.records
        for at in compress(count(), map(_HEADERS, records)) if self._allowance > 0 else ():
            for name, value in records[at].headers:
                if value and value[_FLAG] in _SAMPLED and name.lower() == "traceparent":
                    self._allowance -= self._emit(passage, at) or 1
                    if self._allowance <= 0:
                        return
                    break


def span_rate() -> float:
    """The most spans a second that the environment asks for, or 0. Raises `ServiceError` if they can't be sent."""
    exporter = _setting("OTEL_TRACES_EXPORTER")
    has_endpoint = _setting("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or _setting("OTEL_EXPORTER_OTLP_ENDPOINT")
    if _setting("OTEL_SDK_DISABLED") == "true" or exporter == "none" or not (exporter or has_endpoint):
        return 0
    if exporter not in ("", "otlp"):
        raise ServiceError(f'OTEL_TRACES_EXPORTER is "{exporter}", but Headrace takes only otlp or none')
    protocol = _setting("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _setting("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol not in ("", "http/protobuf"):
        raise ServiceError(
            f'spans are sent as http/protobuf, not "{protocol}": set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to that, '
            f"with the collector's HTTP endpoint, {_TURN_OFF}"
        )
    if not all(map(_is_installed, ("opentelemetry.sdk.trace", "opentelemetry.exporter.otlp.proto.http"))):
        raise ServiceError(f"OTEL_* variables ask for spans, which need the extra: install headrace[otel], {_TURN_OFF}")
    try:
        if 0 <= (rate := float(_setting(_RATE) or _DEFAULT_RATE)) < math.inf:
            return rate
    except ValueError:
        pass
    raise ServiceError(f'{_RATE} must be a number, 0 or more, not "{_setting(_RATE)}"')


@contextmanager
def open_spans(service: Service) -> Iterator[Spans | None]:
    if not (rate := span_rate()):
        yield None
        return
    from headrace.worker.monitoring.otlp import exporting

    with exporting(service) as emit:
        yield Spans(emit, rate)


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:
        return False
