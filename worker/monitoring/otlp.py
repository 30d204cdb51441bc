"""A request's spans, made after the fact from its batch's timings, and sent over OTLP/HTTP from another thread."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import structlog
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, Tracer, get_current_span, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from headrace.schemas.errors import ServiceError
from headrace.schemas.service.service import Service
from headrace.schemas.timings import by_node
from headrace.worker.group.eviction import worker_name
from headrace.worker.monitoring.delivered import Delivered
from headrace.worker.monitoring.spans import Emit

log = structlog.get_logger(__name__)

_FLUSH_S = 3
_MAX_HEADER_BYTES = 1024


def _unquote(record: logging.LogRecord) -> bool:
    """OpenTelemetry's warning quotes the header, which is usually a credential."""
    record.msg, record.args = "a header in OTEL_EXPORTER_OTLP_*HEADERS is not NAME=VALUE, and is left out", ()
    return True


@contextmanager
def exporting(service: Service) -> Iterator[Emit]:
    logging.getLogger("opentelemetry.util.re").addFilter(_unquote)
    own = Resource.create({"service.name": service.name, "service.instance.id": worker_name()})
    try:
        provider = TracerProvider(resource=own.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    except ValueError as error:
        raise ServiceError(f"OpenTelemetry refuses its OTEL_* variables: {error}") from None
    try:
        yield partial(_emit, provider.get_tracer("headrace"))
    finally:
        # The exporter would keep retrying a dead collector into the grace period.
        flushing = threading.Thread(target=provider.shutdown, name="spans", daemon=True)
        flushing.start()
        flushing.join(_FLUSH_S)
        if flushing.is_alive():
            log.warning("the collector has not taken the last spans")


def _emit(tracer: Tracer, delivered: Delivered, at: int) -> int:
    run, batch, index = delivered.run, delivered.batch, delivered.indices[at]
    record = run.records[at]
    headers = {name.lower(): value[:_MAX_HEADER_BYTES].decode("latin-1") for name, value in record.headers if value}
    parent = TraceContextTextMapPropagator().extract(headers)
    if not (get_current_span(parent).get_span_context().is_valid and batch.topic_of(index)):
        return 0
    part, place = batch.locate(index)
    attributes: dict[str, Any] = {
        "messaging.system": "kafka",
        "messaging.operation.type": "process",
        "messaging.operation.name": "process",
        "messaging.destination.name": run.partition.topic,
        "messaging.destination.partition.id": str(run.partition.partition),
        "messaging.kafka.offset": record.offset,
        "messaging.message.id": part.ids[place],
        "headrace.endpoint": delivered.endpoint,
        "headrace.variant": part.variant,
    }
    if part.timings:
        attributes |= {"headrace.workflow": part.timings[-1].workflow, "headrace.batch": part.timings[-1].batch}
    name = f"process {run.partition.topic}"
    request = tracer.start_span(name, parent, SpanKind.CONSUMER, attributes, start_time=run.fetched_ns)
    if not request.is_recording():
        return 0
    ops = by_node(op for timings in part.timings for op in timings.ops)
    if failure := batch.failures.get(index):
        # Its message may quote the request.
        request.set_status(StatusCode.ERROR)
        request.set_attributes({"error.type": failure.code} | ({"headrace.node": failure.op} if failure.op else {}))
        ops = ops if failure.op else []
    within = set_span_in_context(request)
    tracer.start_span("queue", within, start_time=run.fetched_ns).end(delivered.admitted_ns(part))
    for op in ops:
        facts: dict[str, Any] = {"headrace.op": op.op, "headrace.stage": op.stage, "headrace.rows": op.rows}
        facts |= {"headrace.device_ns": op.device_ns} if op.device_ns else {}
        span = tracer.start_span(op.name, within, attributes=facts, start_time=op.start_ns)
        for tag, when_ns in op.marks.items():
            span.add_event(tag, timestamp=when_ns)
        span.end(op.end_ns)
    tracer.start_span("publish", within, start_time=delivered.answered_ns).end(delivered.stored_ns)
    request.end(delivered.stored_ns)
    return len(ops) + 3
