"""A result's form never depends on the requests that shared its batch."""

import json

import pytest

from headrace.pipeline import Pipeline, RequestError

SERVICE = """
workflows:
  main:
    inputs: {x: str}
    nodes: {parsed: {op: parse, reads: request}}
    outputs: {y: parsed.y}
endpoints: {main: {workflow: main}}
"""
PARSE = """
import json
@register("parse")
class Parse(Op):
    def process(self, batch):
        return {"y": [json.loads(text) for text in batch["x"]]}
"""


def tensor(dtype, shape, data):
    return {"dtype": dtype, "shape": shape, "data": data}


FORMS = {
    "[]": [],
    '["a", "b"]': ["a", "b"],
    '"a"': "a",
    "1": tensor("int64", [], [1]),
    str(2**63 + 1): tensor("uint64", [], [2**63 + 1]),
    "0.5": tensor("float64", [], [0.5]),
    "true": tensor("bool", [], [True]),
    "[1]": tensor("int64", [1], [1]),
    "[1, 2]": tensor("int64", [2], [1, 2]),
    "[0.5, 2]": tensor("float64", [2], [0.5, 2]),
}
BATCHES = [
    ["[]"],
    ["[]", '["a", "b"]'],
    ["1", "0.5", "true"],
    ["1", str(2**63 + 1)],
    ["[]", "[1]", "[1, 2]", "[0.5, 2]"],
    list(FORMS),
]


@pytest.mark.parametrize("cache", [None, {"max_bytes": 1 << 20}], ids=["", "cached"])
def test_each_request_gets_the_form_that_it_gets_alone(deploy, cache):
    service = deploy(SERVICE.replace("workflow: main", "workflow: main, batch: {max_wait_ms: 300}"), PARSE, cache=cache)
    service.start()
    sent = []
    for batch in BATCHES * 2:
        service.wire.send(
            service.requests, [json.dumps({"inputs": {"x": text}}).encode() for text in batch], partition=0
        )
        answers = service.answers(len(sent := sent + batch))
    assert [one.get("outputs") for one in answers] == [{"y": FORMS[text]} for text in sent]
    assert answers[1]["batch"] == answers[2]["batch"]


def test_the_rows_of_one_call_share_the_widest_form(write_service):
    with Pipeline.from_file(write_service(SERVICE, PARSE), "main") as run:
        assert run({"x": ["1", "0.5"]})["y"].tolist() == [1, 0.5]
        assert [row.tolist() for row in run({"x": ["[]", "[1]", "[2, 3]"]})["y"]] == [[], [1], [2, 3]]
        assert run({"x": ["[]", "[]"]})["y"] == [[], []]


def test_python_numbers_take_the_declared_type(write_service):
    ops = PARSE + '    output_types = lambda *_: {"y": ColumnType("float32")}'
    with Pipeline.from_file(write_service(SERVICE, ops), "main") as run:
        assert {run({"x": texts})["y"].dtype.name for texts in (["1"], ["1", "0.5"])} == {"float32"}


@pytest.mark.parametrize("shape", ["[-1]", "[-1, 2]"])
def test_several_empty_lists_are_no_empty_row(write_service, shape):
    text = f"""workflows: {{main: {{inputs: {{x: {{dtype: int64, shape: {shape}}}}}, outputs: {{y: request.x}},
        nodes: {{a: {{op: parse, reads: request}}}}}}}}"""
    with Pipeline.from_file(write_service(text, PARSE.replace("json.loads(text)", "0")), "main") as run:
        assert run({"x": [[]]})["y"].lengths.tolist() == [0]
        with pytest.raises(RequestError, match=r"bad_request.*got \[3, 0\]"):
            run({"x": [[[], [], []]]})
