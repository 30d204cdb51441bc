"""Spans, as an OTLP/HTTP receiver gets them."""

import os
import socket
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import msgpack
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from headrace.pipeline import ServiceError
from headrace.worker.monitoring.otlp_settings import span_rate
from headrace.worker.monitoring.spans import Spans
from tests.support.processes import headrace

SERVICE = """
workflows:
  main:
    inputs: {text: str}
    nodes:
      sized: {op: size, reads: request}
      cast: {op: cast, reads: {x: sized.y}, config: {dtype: float32}}
    outputs: {y: cast.y}
endpoints: {main: {workflow: main}}
"""
OPS = """
import sys
from pathlib import Path

@register("size")
class Size(Op):
    def process(self, batch):
        batch.mark("began")
        batch.reject([text == "secret refused" for text in batch["text"]], "secret refused")
        return {"y": np.array([len(text) for text in batch["text"]])}

    def teardown(self):
        Path(__file__).with_name("modules").write_text(" ".join(sys.modules))
"""
PARENT = "00f067aa0ba902b7"
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


def request(trace, flags="01", text="secret text", name="traceparent"):
    headers = [(name, f"00-{trace:032x}-{PARENT}-{flags}"), ("tracestate", "shop=7"), ("token", "secret header")]
    return {"value": msgpack.packb({"id": str(trace), "inputs": {"text": text}}), "headers": headers}


def attributes(owner):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in owner.attributes}


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def receiver():
    posts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"http://127.0.0.1:{server.server_port}", posts
        server.shutdown()


def test_sampled_requests_continue_their_traces_and_are_flushed_at_exit(deploy, receiver):
    service, (address, posts) = deploy(SERVICE, OPS), receiver
    untraced = [
        request(4, "00"),
        request(0),
        request(5, name="other"),
        {**request(6), "headers": [("traceparent", None)]},
    ]
    malformed = {**request(3, "03", name="TraceParent"), "value": b"secret garbage"}
    service.wire.send(service.requests, [*untraced, request(1), request(2, text="secret refused"), malformed])
    settings = {
        ENDPOINT: address,
        "OTEL_EXPORTER_OTLP_HEADERS": "x-key=secret-key,a mistyped secret",
        "OTEL_RESOURCE_ATTRIBUTES": "team=search",
        "OTEL_BSP_SCHEDULE_DELAY": 3_600_000,
    }
    worker = service.start(env=settings)
    service.wait_until_done()
    assert not posts and worker.stop() == 0 and "secret" not in worker.log and "NAME=VALUE" in worker.log

    ((path, headers, body),) = posts
    assert (path, headers["x-key"]) == ("/v1/traces", "secret-key") and b"secret" not in body
    (sent,), traces = ExportTraceServiceRequest.FromString(body).resource_spans, defaultdict(dict)
    assert attributes(sent.resource).items() >= {"service.name": service.group, "team": "search"}.items()
    for span in sent.scope_spans[0].spans:
        traces[int.from_bytes(span.trace_id)][span.name] = span
    whole = f"process {service.requests}"
    assert traces.keys() == {1, 2, 3}
    assert traces[1].keys() == {whole, "queue", "sized", "cast", "publish"}
    assert traces[3].keys() == {whole, "queue", "publish"}

    top, children = traces[1][whole], [traces[1][name] for name in ("queue", "sized", "cast", "publish")]
    assert (top.parent_span_id.hex(), top.trace_state, top.kind) == (PARENT, "shop=7", top.SPAN_KIND_CONSUMER)
    assert {child.parent_span_id for child in children} == {top.span_id}
    times = [time for child in children for time in (child.start_time_unix_nano, child.end_time_unix_nano)]
    assert times == sorted(times) and (times[0], times[-1]) == (top.start_time_unix_nano, top.end_time_unix_nano)
    facts = attributes(top)
    assert (facts["messaging.message.id"], facts["messaging.kafka.offset"]) == ("1", 4)
    batches = (msgpack.unpackb(record.value()) for record in service.wire.read(service.timings))
    ops = next(one["ops"] for one in batches if one["batch"] == facts["headrace.batch"])
    assert times[2:6] == [op[edge] for op in ops for edge in ("start_ns", "end_ns")]
    assert {event.name: event.time_unix_nano for event in children[1].events} == ops[0]["marks"]

    refused = traces[2][whole]
    assert (top.status.code, refused.status.code) == (top.status.STATUS_CODE_UNSET, top.status.STATUS_CODE_ERROR)
    assert attributes(refused).items() >= {"error.type": "bad_request", "headrace.node": "sized"}.items()


def test_a_collector_that_never_answers_holds_up_neither_results_nor_the_exit(deploy):
    service = deploy(SERVICE, OPS)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        worker = service.start(
            env={ENDPOINT: address, "OTEL_BSP_SCHEDULE_DELAY": 1, "OTEL_EXPORTER_OTLP_TIMEOUT": 3600}
        )
        service.wire.send(service.requests, [request(1)])
        with silent.accept()[0]:
            service.wire.send(service.requests, map(request, range(2, 1001)))
            service.wait_until_done()
            assert worker.stop() == 0
    assert service.wire.count(service.results) == 1000 and worker.events("the collector has not taken the last spans")


def test_with_no_settings_opentelemetry_is_not_imported(deploy, tmp_path):
    service = deploy(SERVICE, OPS)
    service.wire.send(service.requests, [request(1)])
    worker = service.start()
    service.wait_until_done()
    assert worker.stop() == 0
    modules = (tmp_path / "modules").read_text()
    assert "headrace.worker.monitoring.spans" in modules and "opentelemetry" not in modules


@pytest.mark.parametrize(("idle_s", "allowed"), [(0, 200 + 10 * 200), (1000, 200 + 200 + 10 * 200)])
def test_a_producer_that_samples_everything_gets_the_rate_and_no_more(idle_s, allowed):
    record = SimpleNamespace(headers=[("traceparent", f"00-{1:032x}-{PARENT}-01".encode())])
    emitted, run = [], SimpleNamespace(records=[record] * 1000)
    spans = Spans(lambda _, at: emitted.append(at) or 5, rate=200)
    for at_ms in [*range(0, 5001, 10), *range(5000 + idle_s * 1000, 10_001 + idle_s * 1000, 10)]:
        spans.delivered(SimpleNamespace(run=run, stored_ns=10**18 + at_ms * 10**6))
    assert len(emitted) * 5 == pytest.approx(allowed, abs=10)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"OTEL_TRACES_EXPORTER": "none"}, 0),
        ({"OTEL_SDK_DISABLED": "True"}, 0),
        ({ENDPOINT: "", "OTEL_SERVICE_NAME": "search"}, 0),
        ({ENDPOINT: "", "OTEL_TRACES_EXPORTER": "otlp"}, 200),
        ({"HEADRACE_SPANS_PER_SECOND": "1000"}, 1000),
        ({"HEADRACE_SPANS_PER_SECOND": "many"}, "must be a number"),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "only otlp or none"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, 'http/protobuf, not "grpc"'),
    ],
)
def test_the_standard_variables_switch_spans_on_and_off(monkeypatch, settings, expected):
    for name, value in ({ENDPOINT: "http://127.0.0.1"} | settings).items():
        monkeypatch.setenv(name, value)
    if isinstance(expected, str):
        with pytest.raises(ServiceError, match=expected):
            span_rate()
    else:
        assert span_rate() == expected


def test_asking_for_spans_without_the_extra_says_what_to_install(deploy, tmp_path):
    (tmp_path / "opentelemetry.py").write_text("raise ModuleNotFoundError(__name__)")
    done = headrace("run", deploy(SERVICE, OPS).file, env={ENDPOINT: "http://127.0.0.1", "PYTHONPATH": tmp_path})
    assert done.returncode == 2 and "install headrace[otel]" in done.stderr and "Traceback" not in done.stderr
