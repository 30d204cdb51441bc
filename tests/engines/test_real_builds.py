"""Real engines, built by TensorRT-RTX with no GPU."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

from headrace.pipeline import Pipeline, RequestError
from headrace.pipeline.ops.tensor_op import TensorOp
from tests.engines import services
from tests.engines.services import floats, one_model
from tests.engines.test_examination import FOUR, LAYOUTS, W
from tests.support import minilm, models
from tests.support.english import english
from tests.support.processes import headrace


def build(file, folder, sm=89):
    done = headrace("build", file, "--sm", sm, "--out", folder / "plans")
    return done, {plan.name.split("-")[0]: plan.stat().st_size for plan in folder.glob("plans/*.plan")}


def test_minilm_and_its_tensor_ops_build_in_both_precisions(write_service, tmp_path):
    sizes = {}
    for precision in ("fp32", "fp16"):
        file = write_service(minilm.SERVICE.read_text().replace("fp16", precision))
        done, sizes[precision] = build(file, tmp_path / precision)
        assert done.returncode == 0, done.stderr
        assert sizes[precision].keys() == {"minilm", "MeanPool", "Normalize"}
    assert 40e6 < sizes["fp16"]["minilm"] < 0.7 * sizes["fp32"]["minilm"]
    assert build(file, tmp_path / "fp16")[0].stdout.count("already built") == 3


@pytest.mark.parametrize(("name", "code"), [("float", 1), ("float16", 10)])
def test_every_tensor_op_builds(write_service, tmp_path, name, code):
    graph = f"(float[n, 5, 4] x) => ({name}[n, 5, 4] y) {{y = Cast<to = {code}>(x)}}"
    models.save(tmp_path / "cast.onnx", graph)
    models.save(tmp_path / "eye.onnx", "(float[n, 3, 5, 4] x) => (float[n, 3, 5, 4] y) {y = Relu(x)}")
    text = """
    models: {cast: {source: cast.onnx}, eye: {source: eye.onnx}}
    workflows:
      main:
        inputs: {x: {dtype: float32, shape: [5, 4]}, mask: {dtype: bool, shape: [5]},
                 image: {dtype: uint8, shape: [5, 4, 3]}}
        nodes:
          cast: {op: infer, reads: request, config: {model: cast}}
          mean: {op: mean_pool, reads: {x: cast.y, mask: request.mask}}
          unit: {op: normalize, reads: {x: cast.y}}
          first: {op: first_token, reads: {x: cast.y}}
          soft: {op: softmax, reads: {x: cast.y}}
          odds: {op: sigmoid, reads: {x: cast.y}}
          top: {op: top_k, reads: {x: cast.y}, config: {k: 2}}
          sure: {op: threshold, reads: {x: cast.y}, config: {at_least: 0.1, below: 0.9}}
          whole: {op: cast, reads: {x: cast.y}, config: {dtype: bool}}
          both: {op: concat, reads: {a: cast.y, b: cast.y}}
          blend: {op: weighted_average, reads: {a: cast.y, b: cast.y}}
          scaled: {op: scale_image, reads: {x: request.image}, config: {mean: [1, 2, 3]}}
          seen: {op: infer, reads: {x: scaled.y}, config: {model: eye}}
        outputs: {mean: mean.y, unit: unit.y}
    """
    done, sizes = build(write_service(text), tmp_path)
    assert done.returncode == 0, done.stderr
    assert sizes.keys() == {"cast", "eye", *(op.__name__ for op in TensorOp.__subclasses__())}


def test_a_model_quantised_with_qdq_nodes_builds_and_runs(write_service, tmp_path):
    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": floats(256, 32)}])

        def get_next(self):
            return next(self.feeds, None)

    options = {"ActivationSymmetric": True, "WeightSymmetric": True}
    quantization.quantize_static(
        models.scorer(tmp_path / "float.onnx"), tmp_path / "scorer.onnx", Samples(), extra_options=options
    )
    file = write_service(services.SCORER)
    done, sizes = build(file, tmp_path)
    assert done.returncode == 0 and "scorer" in sizes, done.stderr
    with Pipeline.from_file(file, "main", "onnxruntime") as run:
        np.testing.assert_allclose(run({"x": floats(256, 32)})["score"], models.scores(floats(256, 32)), atol=0.1)


def test_a_dynamically_quantised_model_is_refused_by_operator_and_runs_row_by_row_on_the_cpu(write_service, tmp_path):
    file = write_service(
        minilm.SERVICE.read_text().replace("model.onnx", "model_quantized.onnx").replace("precision: fp16", "")
    )
    done, _ = build(file, tmp_path)
    assert (
        done.returncode == 1
        and "the operator DequantizeLinear is not" in done.stderr
        and "Traceback" not in done.stderr
    )
    model, texts = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), english(20)
    with Pipeline.from_file(file, "embed", "onnxruntime") as run:
        np.testing.assert_allclose(
            run({"text": texts})["embedding"], minilm.each_alone(texts, model, minilm.files()[1]), atol=1e-5
        )


def test_an_unsupported_operator_is_reported_by_name(write_service, tmp_path):
    text = one_model(tmp_path, "(float[n, 2, 2] x) => (float[n] y) {y = Det(x)}", "{dtype: float32, shape: [2, 2]}")
    done, sizes = build(write_service(text), tmp_path)
    assert (done.returncode, sizes) == (1, {})
    assert 'model "only": the operator Det is not supported' in done.stderr


def test_an_unknown_compute_capability_lists_the_known_ones(write_service, tmp_path):
    models.scorer(tmp_path / "scorer.onnx")
    done, _ = build(write_service(services.SCORER), tmp_path, sm=61)
    assert done.returncode == 2 and "--sm 61" in done.stderr and "89" in done.stderr


def test_a_model_that_needs_long_rows_builds_with_min_length(write_service, tmp_path):
    graph, kernel = "(float[n, 1, t] x) => (float[n, 1, u] y) {y = Conv(x, kernel)}", np.ones((1, 1, 400), np.float32)
    text = one_model(tmp_path, graph, "{dtype: float32, shape: [1, -1]}", model="max_length: 16000", kernel=kernel)
    assert "set its min_length" in build(write_service(text), tmp_path)[0].stderr
    file = write_service(text.replace("max_length", "min_length: 400, max_length"))
    assert "only" in build(file, tmp_path)[1]
    with Pipeline.from_file(file, "main", "onnxruntime") as run:
        assert run({"x": [np.ones((1, 401))]})["y"][0].tolist() == [[400, 400]]
        with pytest.raises(RequestError, match="shorter than 400"):
            run({"x": [np.ones((1, 399))]})


@pytest.mark.parametrize(
    "layout", ["squeezed", "rows second", "fixed at 4, rows second", "flattened", "no rows at all"]
)
def test_a_model_whose_rows_were_put_first_builds(write_service, tmp_path, layout):
    weights = {"w": W, "one": W[:, :1], "flat": np.array([-1])}
    text = one_model(tmp_path, LAYOUTS[layout][0], FOUR, model="precision: fp16, max_rows: 16", **weights)
    done, sizes = build(write_service(text), tmp_path)
    assert done.returncode == 0 and "only" in sizes, done.stderr
