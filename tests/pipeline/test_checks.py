"""What is refused before anything starts."""

import pytest

from headrace.pipeline import Pipeline, ServiceError
from tests.support import minilm, models


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("encoder.last", "encodr.last", ':28: node "pooled" reads "encodr.last_hidden_state"; did you mean "encoder"?'),
        (
            "hidden_state",
            "hidden",
            ':28: node "pooled": reads "encoder.last_hidden", which "encoder" does not have; did you mean',
        ),
        (
            "unit.y",
            "unit.z",
            ':33: output "embedding": reads "unit.z", which "unit" does not have; did you mean "unit.y"?',
        ),
        ("request.text", "request.txt", 'did you mean "request.text"?'),
        ("request.text", "unit.y", "has a cycle: tokens -> "),
        ("op: normalize", "op: normalise", ':30: node "unit": unknown op "normalise"; did you mean "normalize"?'),
        (
            "max_length",
            "max_len",
            ':21: unknown key "workflows.embed.nodes.tokens.config.max_len"; did you mean "max_length"?',
        ),
        (
            "max_length: 256",
            "max_length: many",
            ":21: workflows.embed.nodes.tokens.config.max_length: Input should be a valid integer",
        ),
        ("max_length: 256", "max_length: 600", "the model takes at most 512 tokens"),
        ("max_length: 256", "dtype: int32", 'takes "input_ids" as int64[-1], but tokens.input_ids is int32[-1]'),
        ("op: normalize", "op: normalize\n        config: {p: 1}", ':31: node "unit": unknown option "p"'),
        ("{model: minilm}", "{model: mini}", ':25: node "encoder": no model "mini"; did you mean "minilm"?'),
        ("text: str", "text: float32", '"text" must be str, but is float32'),
        ("{x: pooled.y}", "{x: tokens.input_ids}", '"x" must hold floats, but is int64[-1]'),
        ("{x: pooled.y}", "{y: pooled.y}", 'its op has no input "y"'),
        ("{x: pooled.y}", "pooled", 'needs "x", but "pooled" has only y; write reads: {x: pooled.OUTPUT}'),
        (", mask: tokens.attention_mask", "", 'its op also needs the input "mask"'),
        ("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", "absent.onnx", "absent.onnx is not a file"),
        ("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", "service.yaml", "is not a readable ONNX model"),
        (
            "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
            "list.onnx",
            ':8: model "minilm": its input "x" is not a tensor',
        ),
        ("hf://Xenova/all-MiniLM-L6-v2/tokenizer.json", "service.yaml", "is not a tokenizer.json"),
        (
            "models:",
            "plugins: [broken.py]\nmodels:",
            ':6: plugin "broken.py": ZeroDivisionError: division by zero (broken.py:2)',
        ),
        ("models:", "plugins: [no_such_module]\nmodels:", "No module named 'no_such_module'"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_mistake_in_a_workflow_is_refused_by_name(tmp_path, before, after, message):
    (tmp_path / "broken.py").write_text("\n1 / 0")
    models.save(tmp_path / "list.onnx", "(seq(float[4]) x) => (int64 y) {y = SequenceLength(x)}")
    (tmp_path / "service.yaml").write_text(minilm.SERVICE.read_text().replace(before, after))
    with pytest.raises(ServiceError) as raised:
        Pipeline.from_file(tmp_path / "service.yaml", "embed")
    assert message in str(raised.value)
