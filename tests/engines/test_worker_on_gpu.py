"""`headrace run --backend tensorrt` on a real GPU, through the embedded broker, which needs no Java."""

import os

import msgpack
import numpy as np
import pytest

from tests.engines import services
from tests.support import minilm
from tests.support.english import english
from tests.support.processes import Background
from tests.support.wire import array_of


@pytest.mark.parametrize("wire", ["embedded"], indirect=True)
def test_a_worker_serves_text_from_the_gpu(tensorrt, wire, write_service, tiny_bert, request):
    endpoints, texts = {"main": {"workflow": "main"}}, english(600)
    file = write_service(services.embedder(tiny_bert), name="gpu", kafka={"brokers": wire.address}, endpoints=endpoints)
    wire.send(
        "gpu.main.requests", (msgpack.packb({"id": str(at), "inputs": {"text": one}}) for at, one in enumerate(texts))
    )
    real = request.node.get_closest_marker("gpu")
    module = "tests.simulation.torch_kernels" if os.environ.get("HEADRACE_TEST_ENGINE") else "headrace"
    with Background("run", file, "--backend", "tensorrt", module=module if real else "tests.simulation") as worker:
        worker.wait_for("ready", timeout=200)
        results = [msgpack.unpackb(record.value()) for record in wire.read("gpu.main.results", len(texts))]
        assert worker.stop() == 0
    got = [array_of(result["outputs"]["embedding"]) for result in sorted(results, key=lambda result: int(result["id"]))]
    want = minilm.each_alone(texts, tiny_bert / "encoder.onnx", tiny_bert / "tokenizer.json", 100)
    np.testing.assert_allclose(got, want, atol=5e-3)
    ops = [op for record in wire.read("gpu.main.timings") for op in msgpack.unpackb(record.value())["ops"]]
    assert {op["name"] for op in ops if op.get("device_ns")} == {"encoder", "pooled", "unit"}
