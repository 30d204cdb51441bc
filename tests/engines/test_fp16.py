"""fp16 is right or refused. The simulated GPU really computes in fp16, so it overflows where a card would."""

import logging
import re

import numpy as np
import onnx
import pytest

from headrace.pipeline import Pipeline, RequestError, ServiceError
from headrace.pipeline.engines.backends import Backends
from headrace.pipeline.engines.fp16.judging import in_half_precision
from headrace.pipeline.engines.gpu.libraries import Library
from headrace.pipeline.planning.plan import best_plans
from headrace.pipeline.versions.loader import Loader
from headrace.schemas.service.service import Service
from tests.engines.services import floats, one_model
from tests.engines.test_examination import MASKED, TABLE, TEXTS, ids_of, text_model
from tests.simulation import simulated_gpu
from tests.support import minilm, models
from tests.support.processes import headrace

EIGHT, HALF = "{dtype: float32, shape: [8]}", "precision: fp16, max_rows: 8"
W = models.weights(8, 8)


def operators_in_half(file):
    service = Service.from_file(file)
    with Backends(service, "onnxruntime", judges_fp16=True) as backends, Loader(service, backends) as loader:
        (call,) = best_plans(["main"], loader)["main"].chains[0].calls
        model = onnx.shape_inference.infer_shapes(
            onnx.load_from_string(in_half_precision(call.model, call.half)), True, True
        )
    halves = {
        info.name for info in model.graph.value_info if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    }
    return [node.op_type for node in model.graph.node if node.output[0] in halves and node.op_type != "Cast"]


@pytest.mark.parametrize("square", ["Pow(centred, two)", "Mul(centred, centred)"])
def test_a_spelt_out_layer_norm_whose_squares_overflow_stays_right(tensorrt, write_service, tmp_path, square):
    graph = f"""(float[n, 8] x) => (float[n, 8] y) {{
        wide = MatMul(x, large) mean = ReduceMean<axes = [-1]>(wide) centred = Sub(wide, mean) squares = {square}
        variance = ReduceMean<axes = [-1]>(squares) safe = Add(variance, tiny) deviation = Sqrt(safe)
        normal = Div(centred, deviation) y = MatMul(normal, w)
    }}"""
    weights = {"large": 600 * W, "w": W, "two": np.float32(2), "tiny": np.float32(1e-12)}
    file, x = write_service(one_model(tmp_path, graph, EIGHT, model=HALF, **weights)), floats(20, 8)
    centred = (wide := x @ weights["large"]) - wide.mean(axis=1, keepdims=True)
    assert (centred**2).max(axis=1).min() > 65_504
    with Pipeline.from_file(file, "main", tensorrt) as run:
        np.testing.assert_allclose(run({"x": x})["y"], centred / wide.std(axis=1, keepdims=True) @ W, atol=0.01)
    assert operators_in_half(file) == ["MatMul", "Sub", "MatMul"]


def test_a_tensor_that_only_real_text_makes_too_large_stays_in_float32(tensorrt, write_service, tmp_path, tiny_bert):
    graph = f"""{MASKED} => (float[n, t, 4] y) {{
        vectors = Gather(table, input_ids) wide = MatMul(vectors, large) y = MatMul(wide, small)
    }}"""
    table, eye = TABLE.copy(), np.eye(4, dtype=np.float32)
    table[ids_of(["."], tiny_bert)[0][1]] = 1000
    text = text_model(tmp_path, tiny_bert, graph, "precision: fp16", table=table, large=eye * 100, small=eye / 100)
    with Pipeline.from_file(file := write_service(text), "main", tensorrt) as run:
        (made,) = run({"text": ["the end."]})["y"]
    np.testing.assert_allclose(made, table[ids_of(["the end."], tiny_bert)[0]], rtol=5e-3)
    assert operators_in_half(file) == ["Gather"]


def test_an_authors_cast_and_a_rotations_angles_stay_in_float32(write_service, tmp_path):
    graph = """(float[n, 8] x) => (float[n, 8] y) {
        a = MatMul(x, w) b = Relu(a) exact = Cast<to = 1>(b) c = Tanh(exact) d = MatMul(c, w)
        angles = MatMul(x, w) turned = Cos(angles) y = Add(d, turned)
    }"""
    file = write_service(one_model(tmp_path, graph, EIGHT, model=HALF, w=W))
    assert operators_in_half(file) == ["MatMul", "Relu", "MatMul", "Add"]


def test_a_mask_of_the_least_float32_does_not_keep_attention_out_of_fp16(tensorrt, write_service, tmp_path, tiny_bert):
    graph = f"""{MASKED} => (float[n, t, 4] y) {{
        v = Gather(table, input_ids) keys = Transpose<perm = [0, 2, 1]>(v) scores = MatMul(v, keys)
        real = Cast<to = 1>(attention_mask) spare = Sub(one, real) flat = Mul(spare, least) bias = Unsqueeze(flat, axis)
        masked = Add(scores, bias) shares = Softmax(masked) y = MatMul(shares, v)
    }}"""
    constants = {"one": np.float32(1), "least": np.finfo(np.float32).min, "axis": np.array([1])}
    file = write_service(text_model(tmp_path, tiny_bert, graph, "precision: fp16", **constants))
    with Pipeline.from_file(file, "main", tensorrt) as run:
        made = run({"text": TEXTS})["y"]
    for got, ids in zip(made, ids_of(TEXTS, tiny_bert), strict=True):
        odds = np.exp(TABLE[ids] @ TABLE[ids].T)
        np.testing.assert_allclose(got, odds / odds.sum(axis=1, keepdims=True) @ TABLE[ids], atol=1e-3)
    assert operators_in_half(file) == ["Gather", "Transpose", "MatMul", "Add", "Softmax", "MatMul"]


# What is added and taken away again leaves fp16 no digits for the answer.
CANCELLING = "(float[n, 8] x) => (float[n, 8] y) {a = MatMul(x, w) b = Add(a, large) y = Sub(b, large)}"


def test_a_model_that_fp16_makes_wrong_is_refused_with_no_gpu_and_still_serves_on_the_cpu(write_service, tmp_path):
    file = write_service(one_model(tmp_path, CANCELLING, EIGHT, model=HALF, w=W, large=np.float32(4000)))
    refusal = r'model "only" can\'t be served in fp16: on example rows, "y" is .* off.*remove precision: fp16'
    done = headrace("check", file)
    assert done.returncode == 2 and re.search(refusal, done.stderr)
    with simulated_gpu(), pytest.raises(ServiceError, match=refusal):
        Pipeline.from_file(file, "main", "tensorrt")
    with Pipeline.from_file(file, "main", "onnxruntime") as run:
        np.testing.assert_allclose(run({"x": floats(3, 8)})["y"], floats(3, 8) @ W, atol=1e-3)


@pytest.mark.parametrize(("port", "dtype"), [("float", "float32"), ("int64", "int64")])
def test_a_row_large_enough_to_overflow_fails_although_its_answer_would_be_finite(
    tensorrt, write_service, tmp_path, port, dtype
):
    graph = f"""({port}[n, 8] x) => (float[n, 8] y) {{
        floats = Cast<to = 1>(x) a = MatMul(floats, large) b = MatMul(a, small) y = Tanh(b)
    }}"""
    eye = np.eye(8, dtype=np.float32)
    text = one_model(tmp_path, graph, EIGHT.replace("float32", dtype), model=HALF, large=eye * 100, small=eye / 10_000)
    with Pipeline.from_file(write_service(text), "main", tensorrt) as run:
        np.testing.assert_allclose(run({"x": np.full((1, 8), 50)})["y"], np.tanh(0.5), atol=1e-3)
        with pytest.raises(RequestError, match=r"op_failed .* at row 1: .*could overflow in fp16"):
            run({"x": [[1] * 8, [700] * 8]})


def test_what_another_model_hands_on_is_held_to_the_limit_too(tensorrt, write_service, tmp_path):
    graph, two = "(float[n, 2] x) => (float[n, 1] y) {a = MatMul(x, w) y = Sigmoid(a)}", "{dtype: float32, shape: [2]}"
    models.save(tmp_path / "first.onnx", "(float[n, 2] x) => (float[n, 2] y) {y = Relu(x)}")
    text = one_model(tmp_path, graph, two, model=HALF, w=np.float32([[1e-4], [-0.5]]))
    text = text.replace("models: {", "models: {first: {source: first.onnx}, ").replace(
        "{only: {op: infer, reads: request",
        "{first: {op: infer, reads: request, config: {model: first}}, only: {op: infer, reads: {x: first.y}",
    )
    with (
        Pipeline.from_file(write_service(text), "main", tensorrt) as run,
        pytest.raises(RequestError, match="overflow"),
    ):
        run({"x": [[70_000, 20]]})


def test_an_overflow_that_no_example_showed_fails_its_row_even_behind_a_decision(tensorrt, write_service, tmp_path):
    graph = "(int64[n] x) => (float[n, 8] y) {vectors = Gather(table, x) y = MatMul(vectors, w)}"
    table, eye = np.float32([[1, 0] * 4, [0, 1] * 4, [9000] * 8]), np.eye(8, dtype=np.float32)
    text = one_model(tmp_path, graph, "int64", model=HALF, table=table, w=9 * eye)
    text = text.replace("model: only}}", "model: only}}, sure: {op: threshold, reads: {x: only.y}, config: {below: 5}}")
    with Pipeline.from_file(write_service(text.replace("y: only.y}\n", "y: sure.y}\n")), "main", tensorrt) as run:
        assert run({"x": [1]})["y"].tolist() == [[True, False] * 4]
        with pytest.raises(RequestError, match=r"at row 1: only\.y overflowed in fp16"):
            run({"x": [0, 2]})


def test_check_judges_minilm_whose_layer_norms_are_spelt_out():
    found = re.search(r"fp16 on TensorRT: error (\S+) .* largest value (\S+)", headrace("check", minilm.SERVICE).stdout)
    assert 1e-5 < float(found[1]) < 5e-3 and float(found[2].replace(",", "")) < 65_504 / 4


def test_tensorrts_warnings_about_precision_are_shown(caplog):
    with simulated_gpu(), caplog.at_level(logging.WARNING):
        library = Library()
        for message in ("Running layernorm after self-attention in FP16 may cause overflow.", "A tactic was skipped."):
            library.logger.log(library.trt.ILogger.Severity.WARNING, message)
    assert [one.warning for one in caplog.records] == [
        "Running layernorm after self-attention in FP16 may cause overflow."
    ]
