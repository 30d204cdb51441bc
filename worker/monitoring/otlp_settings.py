"""Whether the environment asks for spans. OpenTelemetry itself is imported only where it does."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from headrace.schemas.errors import ServiceError
from headrace.schemas.service.service import Service
from headrace.worker.monitoring.spans import Spans

_RATE = "HEADRACE_SPANS_PER_SECOND"
_DEFAULT_RATE = 200
_TURN_OFF = "or set OTEL_TRACES_EXPORTER=none"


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
