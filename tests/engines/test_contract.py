"""What holds on every backend: ONNX Runtime, the simulated GPU, and a real one where there is one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from headrace.pipeline import Pipeline, RequestError
from tests.engines import services
from tests.engines.services import floats, one_model
from tests.support import minilm, models
from tests.support.english import english


def close(got, want):
    """Loose enough for TF32, and far tighter than any mix-up of rows."""
    np.testing.assert_allclose(got, want, atol=5e-3, rtol=5e-3)


def alone(texts, folder):
    return minilm.each_alone(texts, folder / "encoder.onnx", folder / "tokenizer.json", 100)


def test_every_batch_size_gives_each_row_its_own_answer(backend, write_service, tmp_path):
    models.scorer(tmp_path / "scorer.onnx")
    with Pipeline.from_file(write_service(services.SCORER), "main", backend) as run:
        for rows in (1, 2, 5, 63, 64, 65, 1000, 3):
            x = floats(rows, 32)
            close(run({"x": x})["score"], models.scores(x))


@pytest.mark.parametrize("precision", ["", "precision: fp16", "precision: fp32"])
def test_a_text_among_others_gets_the_answer_that_it_gets_alone(backend, write_service, tiny_bert, precision):
    texts = ["", "word " * 500, "東京は晴れです", *english(150)]
    with Pipeline.from_file(write_service(services.embedder(tiny_bert, precision)), "main", backend) as run:
        close(run({"text": texts})["embedding"], alone(texts, tiny_bert))


def test_an_output_of_varying_length_comes_back_without_padding(backend, write_service, tiny_bert):
    text = services.embedder(tiny_bert).replace("{embedding: unit.y}", "{states: encoder.last_hidden_state}")
    texts, tokenizer = english(40), minilm.load_tokenizer(tiny_bert / "tokenizer.json", 100)
    with Pipeline.from_file(write_service(text), "main", backend) as run:
        states = run({"text": texts})["states"]
    assert [row.shape for row in states] == [(len(tokenizer.encode(one).ids), 8) for one in texts]
    means = np.stack([row.mean(axis=0) for row in states])
    close(means / np.linalg.norm(means, axis=1, keepdims=True), alone(texts, tiny_bert))


def test_rows_with_no_mask_are_never_padded(backend, write_service, tmp_path):
    graph = "(float[n, 2, t] x) => (float[n, 2] y) {y = ReduceMax<axes = [2], keepdims = 0>(x)}"
    text = one_model(tmp_path, graph, "{dtype: float32, shape: [2, -1]}", model="max_length: 70, max_rows: 8")
    rows = [-1 - np.abs(floats(2, length, seed=at)) for at, length in enumerate([3, 70, 3, 1, 17, 16, *[5] * 20])]
    with Pipeline.from_file(write_service(text), "main", backend) as run:
        close(run({"x": rows})["y"], [row.max(axis=1) for row in rows])


def test_an_output_may_have_a_length_of_its_own(backend, write_service, tmp_path):
    graph = "(float[n, t] x) => (float[n, u] y) {y = Concat<axis = 1>(x, x)}"
    text = one_model(tmp_path, graph, "{dtype: float32, shape: [-1]}", model="max_length: 40, max_rows: 4")
    rows = [floats(length) for length in (4, 40, 1, 4)]
    with Pipeline.from_file(write_service(text), "main", backend) as run:
        assert [row.tolist() for row in run({"x": rows})["y"]] == [row.tolist() * 2 for row in rows]


@pytest.mark.parametrize(("length", "code"), [(41, "too_large"), (0, "bad_request")])
def test_a_row_outside_the_shapes_is_refused(backend, write_service, tmp_path, length, code):
    graph = "(float[n, t] x) => (float[n, t] y) {y = Relu(x)}"
    text = one_model(tmp_path, graph, "{dtype: float32, shape: [-1]}", model="max_length: 40, max_rows: 4")
    with Pipeline.from_file(write_service(text), "main", backend) as run, pytest.raises(RequestError) as raised:
        run({"x": [floats(40), floats(length)]})
    assert (raised.value.code, raised.value.row, raised.value.op) == (code, 1, "only")


def test_integer_and_boolean_tensors_and_several_outputs(backend, write_service, tmp_path):
    graph = "(int32[n, 3] x) => (int32[n, 3] y, bool[n, 3] big) {y = Add(x, x) big = Greater(x, five)}"
    text = one_model(tmp_path, graph, "{dtype: int32, shape: [3]}", ["y", "big"], five=np.array([5], np.int32))
    with Pipeline.from_file(write_service(text), "main", backend) as run:
        made = run({"x": [[1, 6, -7], [9, 5, 0]]})
    assert made["y"].tolist() == [[2, 12, -14], [18, 10, 0]]
    assert made["big"].tolist() == [[False, True, False], [True, False, False]]


def test_a_model_with_a_batch_size_of_one_takes_any_number_of_rows(backend, write_service, tmp_path):
    text = one_model(tmp_path, "(float[1, 4] x) => (float[1, 4] y) {y = Relu(x)}", "{dtype: float32, shape: [4]}")
    with Pipeline.from_file(write_service(text), "main", backend) as run:
        close(run({"x": floats(7, 4)})["y"], floats(7, 4).clip(0))


def test_models_of_one_stage_are_joined(backend, write_service, tmp_path):
    services.ensemble_models(tmp_path)
    x = floats(100, 32)
    with Pipeline.from_file(write_service(services.ENSEMBLE), "main", backend) as run:
        made = run({"x": x})
    close(made["both"], services.ensemble_answers(x))
    assert made["sign"][:, 0].round().tolist() == np.sign(made["both"][:, 0]).tolist()


def test_batches_in_flight_at_once_keep_apart_and_results_stay_valid(backend, write_service, tmp_path):
    services.ensemble_models(tmp_path)
    batches = [floats(1 + at * 7 % 50, 32, seed=at) for at in range(40)]
    with Pipeline.from_file(write_service(services.ENSEMBLE), "main", backend) as run, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: run({"x": x})["both"], batches))
    for x, result in zip(batches, results, strict=True):
        close(result, services.ensemble_answers(x))


def test_each_piece_of_each_node_is_timed(backend, write_service, tiny_bert):
    with Pipeline.from_file(write_service(services.embedder(tiny_bert)), "main", backend) as run:
        run({"text": english(100)})
    for stage, name in enumerate(["tokens", "encoder", "pooled", "unit"]):
        entries = [one for one in run.timings if one.name == name]
        assert sum(one.rows for one in entries) == 100
        assert all(one.stage == stage and one.start_ns < one.end_ns for one in entries)
        assert all(bool(one.device_ns) == (backend == "tensorrt" and stage > 0) for one in entries)
    first = [next(one for one in run.timings if one.stage == stage) for stage in range(4)]
    assert [one.start_ns for one in first] == sorted(one.start_ns for one in first)
    assert first[-1].end_ns - first[0].start_ns < 60e9


def test_a_built_plan_serves_as_a_model(tensorrt, write_service, tiny_bert, tmp_path):
    Pipeline.from_file(write_service(services.embedder(tiny_bert)), "main", tensorrt).close()
    (plan,) = (tmp_path / "cache").rglob("encoder-*.plan")
    text = services.embedder(tiny_bert, tokens="").replace(f"{tiny_bert}/encoder.onnx, max_rows: 32", str(plan))
    texts = [text for text in english(200) if len(text) < 100]
    with Pipeline.from_file(write_service(text), "main", tensorrt) as run:
        close(run({"text": texts})["embedding"], alone(texts, tiny_bert))
        with pytest.raises(RequestError, match=r"too_large.* longer than 100"):
            run({"text": ["word " * 150]})


def test_a_built_plans_output_may_have_a_length_of_its_own(tensorrt, write_service, tmp_path):
    graph = "(float[n, t] x) => (float[n, u] y) {y = Concat<axis = 1>(x, x)}"
    text = one_model(tmp_path, graph, "{dtype: float32, shape: [-1]}", model="max_length: 40, max_rows: 4")
    Pipeline.from_file(write_service(text), "main", tensorrt).close()
    (plan,) = (tmp_path / "cache").rglob("*.plan")
    with Pipeline.from_file(write_service(text.replace("model.onnx", str(plan))), "main", tensorrt) as run:
        assert [row.tolist() for row in run({"x": [[1], [2, 3]]})["y"]] == [[1, 1], [2, 3, 2, 3]]
