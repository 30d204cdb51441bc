"""The codec, against the msgpack and json libraries."""

import base64
import gc
import json
import math
import subprocess
import sys
import tracemalloc

import msgpack
import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.schemas.codecs.native.request_decoder import RequestDecoder, Split
from headrace.schemas.codecs.native.results import Answers, ResultEncoder
from headrace.schemas.columns import Ragged, take
from headrace.schemas.errors import Failure
from headrace.schemas.limits import LimitsSpec
from headrace.schemas.parsing import decoders_for, parse_all
from headrace.schemas.requests import Messages
from headrace.schemas.service.workflow_spec import WorkflowSpec
from headrace.schemas.timings import OpTiming, Timings, by_node
from tests.support.processes import ROOT
from tests.support.variants import variant

NOW = 5000
VECTOR = {"dtype": "float32", "shape": [2]}


BLUE = variant("blue")


def timings(ids=(), ops=()):
    return Timings("b-1", "service", "endpoint", "blue", "flow", "worker", list(ids), 1, 2, [], list(ops))


def echo(inputs, messages, failures=None, **limits):
    """Results of a workflow that returns its inputs."""
    spec = WorkflowSpec(
        inputs=inputs, nodes={"n": {"op": "o", "reads": "request"}}, outputs=dict.fromkeys(inputs, "n.y")
    )
    values = [one if isinstance(one, bytes | None) else msgpack.packb(one) for one in messages]
    try:
        decoder = RequestDecoder(spec, BLUE, (), LimitsSpec(**limits))
        requests = decoder.decode(Messages(values, lambda wanted: [f"t:0:{at}" for at in wanted], NOW))
    except Split as split:
        results = {
            at: one for group in split.groups for at, one in zip(group, echo(inputs, take(values, group)), strict=True)
        }
        return [results[at] for at in range(len(values))]
    answers = Answers(requests.columns, np.arange(len(requests.owners)), failures or {}, timings(requests.ids))
    encoded = ResultEncoder(inputs, "blue", {"m": "1"}, {}).encode(requests, answers)
    return [json.loads(one) if one.startswith(b"{") else msgpack.unpackb(one) for one in encoded]


def as_json(message):
    return json.dumps(message).encode()


def raw(values, dtype="<f4"):
    return np.array(values, dtype).tobytes()


@pytest.mark.parametrize("count", [1, 300])
@pytest.mark.parametrize(
    "value",
    [[1, 2.5], raw([1, 2.5]), VECTOR | {"data": raw([1, 2.5])}, {"dtype": "float64", "shape": [2], "data": [1, 2.5]}],
)
def test_each_form_of_a_tensor_gives_the_same_result(value, count):
    results = echo({"x": VECTOR}, [{"id": f"é{at}", "inputs": {"x": value}} for at in range(count)])
    outputs = {"x": VECTOR | {"data": raw([1, 2.5])}}
    assert results == [
        {"id": f"é{at}", "variant": "blue", "batch": "b-1", "models": {"m": "1"}, "outputs": outputs}
        for at in range(count)
    ]


def test_many_rows_of_several_outputs_keep_their_own_bytes():
    inputs = {"a": "int8", "b": {"dtype": "float16", "shape": [2, 2]}, "c": "bool"}
    rows = [{"a": at % 100, "b": [[at, 1], [2, 3]], "c": at % 3 == 0} for at in range(200)]
    for row, result in zip(rows, echo(inputs, [{"inputs": row} for row in rows]), strict=True):
        assert result["outputs"] == {
            "a": {"dtype": "int8", "shape": [], "data": raw(row["a"], "i1")},
            "b": {"dtype": "float16", "shape": [2, 2], "data": raw(row["b"], "<f2")},
            "c": {"dtype": "bool", "shape": [], "data": raw(row["c"], "?")},
        }


def test_many_json_results_keep_their_own_ids_and_numbers():
    inputs = {"a": "int8", "b": {"dtype": "float32", "shape": [2, 2]}, "c": "bool"}
    rows = [{"a": at % 100, "b": [[at, "NaN"], [2.5, 3]], "c": at % 3 == 0} for at in range(200)]
    results = echo(inputs, [as_json({"id": f'\0"],[é{at}', "inputs": row}) for at, row in enumerate(rows)])
    for at, (row, result) in enumerate(zip(rows, results, strict=True)):
        assert result.pop("outputs") == {
            "a": {"dtype": "int8", "shape": [], "data": [row["a"]]},
            "b": {"dtype": "float32", "shape": [2, 2], "data": [at, "NaN", 2.5, 3]},
            "c": {"dtype": "bool", "shape": [], "data": [row["c"]]},
        }
        assert result == {"id": f'\0"],[é{at}', "variant": "blue", "batch": "b-1", "models": {"m": "1"}}


def test_json_is_answered_in_json_with_base64_and_spelt_out_floats():
    inputs = {"x": VECTOR, "blob": "bytes", "text": "str"}
    first = {"x": ["NaN", "-Infinity"], "blob": "AP8=", "text": "東京"}
    second = first | {"x": base64.b64encode(raw([1, math.inf])).decode()}
    results = echo(inputs, [b" \n" + as_json({"inputs": first}), as_json({"inputs": second})])
    assert [result["id"] for result in results] == ["t:0:0", "t:0:1"]
    assert results[0]["outputs"] == first | {"x": VECTOR | {"data": ["NaN", "-Infinity"]}}
    assert results[1]["outputs"]["x"]["data"] == [1, "Infinity"]


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        (VECTOR, [1], "inputs.x: expected 2 values, got 1"),
        (VECTOR, b"123", "inputs.x: expected 8 bytes of float32, got 3"),
        (VECTOR, [[1, 2]], "expected the shape [2], got [1, 2]"),
        (VECTOR, [1, [2]], "expected a number, got a list"),
        (VECTOR, [1, "2"], "expected a number, got text"),
        (VECTOR, [1, "NaN"], "expected a number, got text"),
        (VECTOR, [1, None], "expected a number, got null"),
        (VECTOR, [1, 1e300], "1e+300 does not fit float32"),
        (VECTOR, {"dtype": "object", "shape": [2], "data": bytes(16)}, "dtype must be one of"),
        (VECTOR, {"dtype": "float32", "shape": [2**40, 2**40], "data": b""}, "got 0"),
        (VECTOR, VECTOR | {"data": raw([1, 2]), "more": 1}, "unknown field"),
        ("int64", 1.5, "1.5 does not fit int64"),
        ("int64", 2**63, "does not fit int64"),
        ("uint8", -1, "does not fit uint8"),
        ("uint8", {"dtype": "int8", "shape": [], "data": [-1]}, "-1 does not fit uint8"),
        ("bool", b"\2", "2 does not fit bool"),
        ("str", b"bytes", "expected text, got bytes"),
        ("bytes", "text", "expected bytes, got text"),
    ],
)
def test_a_value_that_would_change_or_does_not_fit_is_a_bad_request(kind, value, message):
    (result,) = echo({"x": kind}, [{"id": "a", "inputs": {"x": value}}])
    assert result.keys() == {"id", "variant", "error"} and result["id"] == "a"
    assert result["error"]["code"] == "bad_request" and message in result["error"]["message"]


def test_a_large_integer_beside_a_whole_float_is_exact():
    (result,) = echo({"x": {"dtype": "int64", "shape": [2]}}, [{"inputs": {"x": [2**60 + 1, 2.0]}}])
    assert result["outputs"]["x"]["data"] == raw([2**60 + 1, 2], "<i8")


GOOD = {"id": "a", "inputs": {"x": 1}}


@pytest.mark.parametrize(
    ("message", "name", "code", "text"),
    [
        (None, "t:0:0", "bad_request", "empty"),
        (b"", "t:0:0", "bad_request", "empty"),
        (b"\xc1", "t:0:0", "bad_request", "not a valid msgpack map or JSON object"),
        (b"hello", "t:0:0", "bad_request", "not a msgpack map or a JSON object"),
        (msgpack.packb(GOOD) + b"\0", "t:0:0", "bad_request", "trailing"),
        (b'{"inputs": {"x": ' + b"[" * 100_000, "t:0:0", "bad_request", "nested too deeply"),
        (b"\x81\xa6inputs\x81\xa1x\xdd\xff\xff\xff\xff", "t:0:0", "bad_request", "truncated"),
        (GOOD | {"id": 7}, "t:0:0", "bad_request", "id: Expected `str"),
        ({"id": "a"}, "a", "bad_request", "inputs: is missing"),
        ({"id": "a", "inputs": {}}, "a", "bad_request", "inputs.x: is missing"),
        ({"id": "a", "inputs": {"X": 1}}, "a", "bad_request", 'unknown input "X"; did you mean "x"?'),
        (GOOD | {"row": 1}, "a", "bad_request", 'unknown field "row"; did you mean "rows"?'),
        (GOOD | {"outputs": ["z"]}, "a", "bad_request", 'no output "z"'),
        (GOOD | {"reply_to": "other"}, "a", "bad_request", "not among the endpoint's reply_topics"),
        (GOOD | {"workflow": "other"}, "a", "bad_request", "workflow: this endpoint does not allow it"),
        ({"id": "a", "x": 1}, "a", "bad_request", '"x" belongs under "inputs"'),
        (b'{"inputs": {"x": NaN}}', "t:0:0", "bad_request", "in quotes"),
        (GOOD | {"rows": 10**9}, "a", "too_large", "limits.max_rows, 100,000"),
        (GOOD | {"deadline": NOW - 1}, "a", "expired", "deadline"),
        (GOOD | {"variant": "green"}, "a", "wrong_variant", '"blue"'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_message_fails_alone(message, name, code, text):
    bad, good = echo({"x": "int8"}, [message, GOOD | {"deadline": NOW + 1, "variant": "blue"}])
    assert (bad["id"], bad["error"]["code"]) == (name, code) and text in bad["error"]["message"]
    assert good["outputs"]["x"]["data"] == b"\1"


def test_rows_share_a_batch_and_come_back_with_their_first_dimension():
    inputs = {"query": {"dtype": "str", "shared": True}, "ids": {"dtype": "int8", "shape": [-1]}}
    packed = {"dtype": "int8", "shape": [3], "data": b"\1\2\3", "offsets": [0, 1, 3]}
    messages = [
        {"rows": 2, "inputs": {"query": "q", "ids": [[1], [2, 3]]}},
        {"inputs": {"query": "r", "ids": [4]}, "outputs": ["ids"], "trace": True},
        {"rows": 2, "inputs": {"query": "q", "ids": packed}},
        {"rows": 2, "inputs": {"query": "s", "ids": b"\5\6"}},
        {"rows": 3, "inputs": {"query": "s", "ids": [[1]]}},
    ]
    uneven, traced, same, even, short = echo(inputs, messages)
    assert uneven["outputs"] == same["outputs"] == {"query": ["q", "q"], "ids": packed}
    assert traced["outputs"] == {"ids": {"dtype": "int8", "shape": [1], "data": b"\4"}}
    assert traced["timings"]["ids"] == [traced["id"]]
    assert even["outputs"]["ids"] == {"dtype": "int8", "shape": [2, 1], "data": b"\5\6"}
    assert short["error"]["message"] == "inputs.ids: expected 3 rows, got 1"


def test_a_shared_input_cannot_be_blown_up_by_rows():
    inputs = {"query": {"dtype": "int8", "shape": [-1], "shared": True}}
    (result,) = echo(inputs, [{"rows": 100_000, "inputs": {"query": bytes(400_000)}}])
    assert result["error"]["code"] == "too_large"


def test_a_trace_has_one_entry_for_each_node():
    ops = [OpTiming("a", "o", 0, 2, 5, 9, 3), OpTiming("b", "o", 1, 5, 9, 20), OpTiming("a", "o", 0, 3, 1, 7, 4)]
    assert by_node(ops) == [OpTiming("a", "o", 0, 5, 1, 9, 7), ops[1]] and ops[0].rows == 2


def test_one_failed_row_fails_its_request_and_is_named():
    messages = [GOOD, {"rows": 3, "inputs": {"x": [1, 2, 3]}}, GOOD]
    results = echo({"x": "int8"}, messages, {3: Failure("op_failed", "no", "n")})
    assert [result.get("error") for result in results] == [
        None,
        {"code": "op_failed", "message": "no", "op": "n", "row": 2},
        None,
    ]


NUMBERS = st.one_of(st.integers(-200, 200), st.sampled_from([1.0, 0.5, 2**60 + 1, True, None, "NaN", 1e300]))
VALUES = st.one_of(st.lists(NUMBERS, min_size=1, max_size=3), st.binary(min_size=15, max_size=16), NUMBERS)
MESSAGES = st.one_of(
    st.builds(lambda x, y: {"id": "a", "inputs": {"x": x, "y": y}}, VALUES, VALUES),
    st.builds(lambda x: {"id": "a", "inputs": {"x": x, "y": x}}, st.lists(st.integers(0, 9), min_size=2, max_size=2)),
    st.builds(lambda x: as_json({"id": "j", "inputs": {"x": x, "y": [1]}}), st.lists(NUMBERS, min_size=2, max_size=2)),
    st.builds(lambda n: {"id": "r", "rows": n, "inputs": {"x": [[1, 2], [3, 4]], "y": [[1], []]}}, st.integers(1, 3)),
    st.binary(max_size=20),
)


@given(st.lists(MESSAGES, min_size=1, max_size=30))
def test_a_requests_result_never_depends_on_its_neighbours(messages):
    inputs = {"x": {"dtype": "int64", "shape": [2]}, "y": {"dtype": "float32", "shape": [-1]}}
    for message, result in zip(messages, echo(inputs, messages), strict=True):
        assert result | {"id": ""} == echo(inputs, [message])[0] | {"id": ""}


def test_a_length_that_varies_may_be_any_dimension():
    (result,) = echo({"x": {"dtype": "int8", "shape": [2, -1]}}, [{"inputs": {"x": [[1, 2, 3], [4, 5, 6]]}}])
    assert result["outputs"]["x"] == {"dtype": "int8", "shape": [2, 3], "data": b"\1\2\3\4\5\6"}


def test_ragged_refuses_offsets_that_do_not_span_its_values():
    with pytest.raises(ValueError, match="offsets must rise"):
        Ragged(np.zeros(3), np.array([0, 2, 1, 3]))


def test_timings_too_large_for_one_record_are_divided_and_lose_nothing():
    ids, ops = [f"{at:030}" for at in range(1000)], [OpTiming("n", "o", 0, at, 1, 2) for at in range(50)]
    parts = timings(ids, ops).encode(4000)
    assert max(map(len, parts)) <= 4000
    records = list(map(msgpack.unpackb, parts))
    assert [one for record in records for one in record["ids"]] == ids
    assert [op["rows"] for record in records for op in record["ops"]] == list(range(50))
    assert records[-1]["ops"][0].keys() == {"name", "op", "stage", "rows", "start_ns", "end_ns"}


VARYING = {"dtype": "uint8", "shape": [-1]}


@pytest.mark.parametrize("encode", [msgpack.packb, msgspec.json.encode])
@pytest.mark.parametrize(
    ("kind", "limit", "within", "past"),
    [
        ("bytes", {"max_request_bytes": 200}, {"x": bytes(100)}, {"x": bytes(200)}),
        ("str", {"max_text_characters": 50}, {"x": "é" * 50}, {"x": "é" * 51}),
        ("str", {"max_text_characters": 50}, {"x": ["a" * 50] * 9, "rows": 9}, {"x": ["a", "a" * 51], "rows": 2}),
        ("int8", {"max_rows": 3}, {"x": [1] * 3, "rows": 3}, {"x": [1] * 4, "rows": 4}),
        (VARYING, {"max_elements": 100}, {"x": [1] * 90}, {"x": [1] * 101}),
        (VARYING, {"max_elements": 99}, {"x": bytes(99)}, {"x": bytes(102)}),
        (VARYING, {"max_elements": 100}, {"x": [[1]] * 40, "rows": 40}, {"x": [[]] * 101, "rows": 101}),
        (VARYING, {"max_depth": 3}, {"x": [1]}, {"x": [[1]], "rows": 1}),
    ],
)
def test_a_request_past_a_limit_is_refused_by_its_name_and_keeps_its_id(encode, kind, limit, within, past):
    messages = [
        encode({"id": "a", "inputs": {"x": one["x"]}, "rows": one.get("rows")}) for one in (within, past, within)
    ]
    before, refused, after = echo({"x": kind}, messages, **limit)
    assert "outputs" in before and before == after
    assert refused["id"] == "a" and f"limits.{next(iter(limit))}" in refused["error"]["message"]


@pytest.mark.parametrize(
    "listed",
    [b"\xdd" + (10**6).to_bytes(4) + b"\x90" * 10**6, b"\xdc\x03\xe8" + (b"\xdc\x03\xe8" + b"\x90" * 1000) * 1000, b""],
    ids=["flat", "nested", "JSON"],
)
def test_too_many_elements_are_refused_before_they_take_memory(listed):
    message = b"\x81\xa6inputs\x81\xa1x" + listed if listed else b'{"inputs":{"x":[' + b"[]," * 10**6 + b"[]]}}"
    tracemalloc.start()
    (result,) = echo({"x": VARYING}, [message], max_elements=10_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result["error"]["code"] == "too_large" and peak < 8 * len(message)


def test_malformed_messages_leave_nothing_for_the_garbage_collector():
    decoders = decoders_for(dict[str, int])
    gc.collect()
    assert list(parse_all([b"{}", b"{", b"nonsense", b'{"a": ""}'], decoders).errors) == [1, 2, 3]
    assert gc.collect() == 0


def test_a_message_that_cannot_be_measured_is_not_let_through():
    message = b"\x81\xa6inputs\x82\xa1x\xd4\xfe\x00\xa1x" + msgpack.packb([1] * 5000)
    assert "error" in echo({"x": VARYING}, [message], max_elements=1000)[0]


def test_a_short_fuzz_run_finds_nothing():
    # libFuzzer's memory cap goes by `getrusage`, which counts the peak of its parent too. A shell is a small parent.
    command = ["sh", "-c", '"$0" -m tests.schemas.fuzz -runs=5000 -seed=1; exit $?', sys.executable]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "Done 5000 runs" in done.stderr, done.stderr[-3000:]
