"""scikit-learn's pipelines as skl2onnx exports them, against scikit-learn's own answers."""

import numpy as np
import pytest

from headrace.pipeline import Pipeline, RequestError

REVIEWS = ["great food and friendly staff", "cold food, rude staff", "friendly and quick", "rude and slow", "great"]
MOODS = ["happy", "angry", "happy", "angry", "happy"]


@pytest.fixture
def serve(write_service, tmp_path):
    def load(model, ports, inputs):
        from skl2onnx import to_onnx

        (tmp_path / "model.onnx").write_bytes(to_onnx(model, initial_types=ports).SerializeToString())
        nodes = {"model": {"op": "infer", "reads": "request", "config": {"model": "model"}}}
        outputs = {"label": "model.output_label", "odds": "model.output_probability"}
        workflows = {"main": {"inputs": inputs, "nodes": nodes, "outputs": outputs}}
        file = write_service("models: {model: {source: model.onnx}}", workflows=workflows)
        return Pipeline.from_file(file, "main")

    return load


@pytest.mark.parametrize("shape", [[None], [None, 1]])
def test_a_classifier_of_texts_gives_labels_as_text(serve, shape):
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    model = make_pipeline(TfidfVectorizer(), LogisticRegression(C=50)).fit(REVIEWS, MOODS)
    texts = ["RUDE staff", "", "great, great, friendly food and quick too", "東京 slow", "nothing known"]
    with serve(model, [("text", StringTensorType(shape))], {"text": "str"}) as run:
        alone = [run({"text": [text]})["odds"][0] for text in texts]
        made = run({"text": texts})
    assert made["label"] == model.predict(texts).tolist() and [one.rows for one in run.timings] == [len(texts)]
    for odds in (alone, made["odds"]):
        np.testing.assert_allclose(odds, model.predict_proba(texts), atol=1e-5)


def test_columns_of_categories_run_in_batches_and_an_unknown_one_fails_alone(serve):
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    rows = [["card", "web"], ["cash", "shop"], ["voucher", "web"], ["card", "shop"]]
    model = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(rows, [0, 0, 1, 1])
    with serve(model, [("x", StringTensorType([None, 2]))], {"x": {"dtype": "str", "shape": [2]}}) as run:
        np.testing.assert_allclose(run({"x": rows})["odds"], model.predict_proba(rows), atol=1e-5)
        assert [one.rows for one in run.timings] == [len(rows)]
        with pytest.raises(RequestError, match=r"at row 1: .*Unknown Category"):
            run({"x": [rows[0], ["gold", "web"]]})
