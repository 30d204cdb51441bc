"""On the CPU, a piece that has the machine to itself is spread over its cores."""

import numpy as np
import pytest

from headrace.pipeline import Pipeline
from headrace.pipeline.engines import onnx_runtime
from headrace.pipeline.engines.pieces import Piece
from tests.support import models

SERVICE = """
models: {{wide: {{source: wide.onnx, max_rows: 4, {setting}}}}}
workflows:
  main:
    inputs: {{x: {{dtype: float32, shape: [1024]}}}}
    nodes: {{wide: {{op: infer, reads: request, config: {{model: wide}}}}}}
    outputs: {{y: wide.y}}
"""


@pytest.fixture
def threads_used(monkeypatch):
    """Of each run of a model."""
    used, open_session = [], onnx_runtime.open_session

    def watched(content, threads, folder):
        session = open_session(content, threads, folder)
        run = session.run
        session.run = lambda *arguments: (used.append(threads), run(*arguments))[1]
        return session

    monkeypatch.setattr(onnx_runtime, "open_session", watched)
    monkeypatch.setattr(onnx_runtime, "cpu_count", lambda: 3)
    return used


@pytest.mark.parametrize(
    ("width", "setting", "lone", "among_others"),
    [(2048, "", 3, 1), (8, "", 1, 1), (2048, "threads: 1", 1, 1), (2048, "threads: 2", 2, 2)],
)
def test_only_a_lone_piece_of_a_sizeable_model_is_spread(
    write_service, tmp_path, threads_used, width, setting, lone, among_others
):
    weights, x = models.weights(1024, width), models.weights(8, 1024, seed=1)
    models.save(tmp_path / "wide.onnx", f"(float[n, 1024] x) => (float[n, {width}] y) {{y = MatMul(x, w)}}", w=weights)
    with Pipeline.from_file(write_service(SERVICE.format(setting=setting)), "main", backend="onnxruntime") as run:
        threads_used.clear()
        for rows in (x[:1], x, x[:4]):
            np.testing.assert_allclose(run({"x": rows})["y"], rows @ weights, atol=1e-3)
    assert threads_used == [lone, among_others, among_others, lone]


def test_a_piece_is_not_spread_while_another_runs(write_service, tmp_path, threads_used, monkeypatch):
    text = "(float[n, 1024] x) => (float[n, 2048] y) {y = MatMul(x, w)}"
    models.save(tmp_path / "wide.onnx", text, w=models.weights(1024, 2048))
    inputs, store = {"x": models.weights(1, 1024)}, Piece.store

    def store_after_a_second_call(*arguments):
        monkeypatch.setattr(Piece, "store", store)
        run(inputs)
        store(*arguments)

    with Pipeline.from_file(write_service(SERVICE.format(setting="")), "main", backend="onnxruntime") as run:
        threads_used.clear()
        monkeypatch.setattr(Piece, "store", store_after_a_second_call)
        run(inputs)
    assert threads_used == [3, 1]
