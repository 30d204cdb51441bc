"""Tensor ops and pruned chains, on every backend, against numpy."""

import numpy as np
import onnx
import onnxruntime
import pytest

from headrace.pipeline import Pipeline, RequestError, ServiceError
from tests.engines import services
from tests.engines.services import floats, one_model
from tests.support import minilm, models
from tests.support.english import english

ALL = """
models: {same: {source: same.onnx, max_rows: 8}, eye: {source: eye.onnx, max_rows: 8}}
workflows:
  main:
    inputs: {x: {dtype: float32, shape: [5, 4]}, image: {dtype: uint8, shape: [2, 4, 3]}}
    nodes:
      x: {op: infer, reads: request, config: {model: same}}
      first: {op: first_token, reads: {x: x.y}}
      soft: {op: softmax, reads: {x: x.y}}
      odds: {op: sigmoid, reads: {x: x.y}}
      top: {op: top_k, reads: {x: x.y}, config: {k: 2}}
      sure: {op: threshold, reads: {x: x.y}, config: {at_least: -0.5, below: 1}}
      whole: {op: cast, reads: {x: x.y}, config: {dtype: int32}}
      both: {op: concat, reads: {y: odds.y, "not a name": whole.y}, config: {dtype: float32}}
      blend: {op: weighted_average, reads: {a: x.y, b: odds.y}, config: {weights: {b: 3, a: 1}}}
      scaled: {op: scale_image, reads: {x: request.image}, config: {mean: [0.1, 0.2, 0.3], std: 0.5}}
      seen: {op: infer, reads: {x: scaled.y}, config: {model: eye}}
    outputs: {first: first.y, soft: soft.y, values: top.values, indices: top.indices, sure: sure.y, both: both.y,
              blend: blend.y, seen: seen.y}
"""


@pytest.fixture
def file(write_service, tmp_path):
    for name, shape in (("same", "5, 4"), ("eye", "3, 2, 4")):
        models.save(tmp_path / f"{name}.onnx", f"(float[n, {shape}] x) => (float[n, {shape}] y) {{y = Identity(x)}}")
    return write_service(ALL)


def test_each_tensor_op_agrees_with_numpy_and_unwanted_ones_are_not_run(backend, file):
    x, image = floats(11, 5, 4) * 3, np.random.default_rng(0).integers(256, size=(11, 2, 4, 3))
    odds = 1 / (1 + np.exp(-x))
    expected = {
        "first": x[:, 0],
        "soft": np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True),
        "values": -np.sort(-x)[..., :2],
        "indices": np.argsort(-x)[..., :2],
        "sure": (x >= -0.5) & (x < 1),
        "both": np.concatenate([odds, np.trunc(x)], axis=-1),
        "blend": (x + 3 * odds) / 4,
        "seen": ((image / 255 - [0.1, 0.2, 0.3]) / 0.5).transpose(0, 3, 1, 2),
    }
    with Pipeline.from_file(file, "main", backend) as run:
        for wanted, nodes in [
            (None, None),
            (["blend"], {"x", "odds", "blend"}),
            (["seen"], {"scaled", "seen"}),
            (None, None),
        ]:
            made = run({"x": x, "image": image}, wanted)
            assert list(made) == (wanted or list(expected)) and nodes in (None, {one.name for one in run.timings})
            for name, column in made.items():
                np.testing.assert_allclose(column, expected[name], atol=1e-4, err_msg=name)
        # The image reaches the GPU as bytes, and is scaled there. Floats are checked on the host before they are cut.
        assert all(
            bool(one.device_ns) == (backend == "tensorrt" and one.name not in ("whole", "both")) for one in run.timings
        )


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("k: 2", "k: 5", "only 4 values"),
        (", config: {dtype: float32}}", "}", "give it a dtype"),
        ("b: 3", "c: 3", "must name exactly its inputs"),
        ("b: odds.y", "b: first.y", "of one shape"),
        ("0.1, 0.2, 0.3", "0.1, 0.2", "one number or 3"),
        ("dtype: int32", "dtype: int33", 'did you mean "int32"'),
        ("{at_least: -0.5, below: 1}", "{}", "give at_least, below or both"),
    ],
)
def test_a_tensor_op_that_does_not_fit_is_refused_at_load(file, write_service, before, after, message):
    with pytest.raises(ServiceError, match=message):
        Pipeline.from_file(write_service(ALL.replace(before, after)), "main", "onnxruntime")


def test_a_model_with_its_weights_in_another_file_runs(backend, write_service, tmp_path):
    path = models.scorer(tmp_path / "scorer.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    with Pipeline.from_file(write_service(services.SCORER), "main", backend) as run:
        np.testing.assert_allclose(run({"x": floats(3, 32)})["score"], models.scores(floats(3, 32)), atol=5e-3)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ServiceError, match=r"weights\.bin is not a file"):
        Pipeline.from_file(write_service(services.SCORER), "main", backend)


def test_a_long_document_gives_a_vector_and_a_span_for_each_window(backend, write_service, tiny_bert):
    text = services.embedder(tiny_bert, tokens="max_length: 24, overflow: window, overlap: 5")
    text = text.replace("{embedding: unit.y}", "{embedding: unit.y, span: tokens.span}")
    texts = [" ".join(english(12)), "", "short", "é " + " ".join(english(30)[20:])]
    with Pipeline.from_file(write_service(text), "main", backend) as run:
        made = run({"text": texts})
    tokenizer = minilm.load_tokenizer(tiny_bert / "tokenizer.json", 24)
    tokenizer.enable_truncation(24, stride=5)
    session = onnxruntime.InferenceSession(tiny_bert / "encoder.onnx")
    for one, vectors, spans in zip(texts, made["embedding"], made["span"], strict=True):
        windows = [whole := tokenizer.encode(one), *whole.overflowing]
        assert spans.tolist() == [[own.offsets[1][0], own.offsets[-2][1]] for own in windows]
        means = np.concatenate([session.run(None, minilm.pad([own.ids]))[0].mean(axis=1) for own in windows])
        np.testing.assert_allclose(vectors, means / np.linalg.norm(means, axis=1, keepdims=True), atol=5e-3)
    assert len(made["span"][0]) > 3 and made["span"][0][-1, 1] == len(texts[0])


@pytest.mark.parametrize(
    ("source", "target", "fits", "strays"),
    [
        ("float32", "uint8", [-0.9, 255.9], [-1, 256, np.nan, np.inf]),
        ("float32", "int32", [-(2**31), 2**31 - 128], [2**31, -(2**32)]),
        ("float16", "int32", [-65_504, 65_504], [np.inf, -np.inf]),
        ("int64", "int8", [-128, 127], [128, -129]),
    ],
)
def test_cast_refuses_a_value_that_an_integer_type_cannot_hold(write_service, source, target, fits, strays):
    node = f"{{op: cast, reads: request, config: {{dtype: {target}}}}}"
    text = f"workflows: {{main: {{inputs: {{x: {source}}}, nodes: {{whole: {node}}}, outputs: {{y: whole.y}}}}}}"
    with Pipeline.from_file(write_service(text), "main") as run:
        assert run({"x": fits})["y"].tolist() == list(map(int, fits))
        for stray in strays:
            with pytest.raises(RequestError, match=f"bad_request .* at row 2: .*does not fit {target}"):
                run({"x": [*fits, stray]})


def test_top_k_puts_nan_first(backend, write_service, tmp_path):
    graph = "(float[n, 4] x) => (float[n, 4] y) {y = Identity(x)}"
    text = one_model(tmp_path, graph, "{dtype: float32, shape: [4]}", model="max_rows: 4")
    text = text.replace("model: only}}", "model: only}}, top: {op: top_k, reads: {x: only.y}, config: {k: 2}}")
    with Pipeline.from_file(write_service(text.replace("y: only.y}\n", "y: top.values}\n")), "main", backend) as run:
        made = run({"x": [[1, 5, np.nan, 2], [np.nan, 1, 2, 3]]})["y"]
    np.testing.assert_array_equal(made, [[np.nan, 5], [np.nan, 3]])
