"""`codec: record`, against the json, msgpack and avro libraries."""

import io
import json
import math
from decimal import Decimal

import avro.io
import avro.schema
import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.schemas.errors import Failure, ServiceError
from headrace.schemas.service.service import Service
from tests.support.codecs import Echo
from tests.worker.conftest import DOUBLER

VECTOR = {"dtype": "float64", "shape": [3]}


def record(inputs, sections=None, **endpoint):
    return Echo(inputs, {"codec": "record", "keep": ["id"]} | endpoint, **sections or {})


def answers(echo, events, **options):
    values = [one if isinstance(one, bytes | None) else json.dumps(one).encode() for one in events]
    return [one and (json.loads(one) if one[:1] == b"{" else msgpack.unpackb(one)) for one in echo(values, **options)]


def outcomes(echo, events, **options):
    inferences = [one["inference"] if one else one for one in answers(echo, events, **options)]
    return [one and (one.get("outputs") or one["error"]["message"]) for one in inferences]


def test_a_result_is_the_kept_fields_and_the_inference_in_the_events_own_encoding():
    echo = record({"text": "str", "n": "int64"}, fields={"text": "payload.body"}, keep=["id", "user.name", "absent"])
    event = {"id": 7, "n": 2**62 + 1, "payload": {"body": "привет"}, "user": {"name": "Åsa", "card": "secret"}}
    inference = {"variant": "default", "models": {"m": "1"}, "outputs": {"text": "привет", "n": 2**62 + 1}}
    expected = {"id": 7, "user": {"name": "Åsa"}, "inference": inference}
    as_json, packed = echo([json.dumps(event).encode(), msgpack.packb(event)])
    assert json.loads(as_json) == msgpack.unpackb(packed) == expected


@pytest.mark.parametrize("keep", ["all", ["big", "price", "none", "名前", "deep"]])
def test_kept_fields_come_back_byte_for_byte(keep):
    kept = '"big":123456789012345678901234567890,"price":19.900,"none":null,"名前":"太郎\\u00e9","deep":{"a":[1E400]}'
    (result,) = record({"x": "int8"}, keep=keep)([f'{{{kept},"x":1}}'.encode()])
    assert result.startswith(f"{{{kept},".encode())


def test_kept_msgpack_keeps_bytes_extensions_and_keys_that_are_not_text():
    event = {"x": 1, "raw": b"\xff", "at": msgpack.Timestamp(5, 6), "by_number": {1: 2}, "most": 2**64 - 1}
    (result,) = record({"x": "int8"}, keep="all")([msgpack.packb(event)])
    assert msgpack.unpackb(result, strict_map_key=False).items() >= event.items()


def test_scalar_fields_form_a_vector_with_defaults_and_numbers_written_as_text():
    fields = ["a", {"field": "b.c", "default": "NaN"}, {"field": r"d\.e", "from_text": True, "default": -1}]
    events = [
        {"a": True, "b": {"c": 2.5}, "d.e": " 12.50"},
        {"a": 1, "b": None, "d.e": 3},
        {"a": 1, "b": {"c": None}, "d.e": ""},
        {"a": 0.5},
    ]
    found = outcomes(record({"x": VECTOR}, fields={"x": fields}), events)
    assert [one["x"] for one in found] == [[1, 2.5, 12.5], [1, "NaN", 3], [1, "NaN", -1], [0.5, "NaN", -1]]


@pytest.mark.parametrize(
    ("dtype", "text", "number"),
    [
        ("int64", "9007199254740993", 9007199254740993),
        ("int64", "9007199254740993.0", 9007199254740993),
        ("int64", "007", 7),
        ("float64", "-1e-3", -0.001),
        *(("int64", text, None) for text in ("1.5", "9007199254740993.5", "1e999", "1_000", "٣")),
        *(("float64", text, None) for text in ("1,5", "1e999", "0x10", "")),
    ],
)
def test_a_number_written_as_text_is_read_exactly_or_refused(dtype, text, number):
    (found,) = outcomes(record({"x": dtype}, fields={"x": {"field": "n", "from_text": True}}), [{"n": text}])
    assert found.startswith("n: ") if number is None else found == {"x": number}


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ({"a": 1, "b": {"c": 2}}, "d: is missing or null"),
        ({"a": 1, "b": {"c": None}, "d": 3}, "b.c: is missing or null"),
        ({"a": "1", "b": {"c": 2}, "d": 3}, "a: expected a number, got text; from_text: true"),
        ({"a": 1, "b": {"c": [2]}, "d": 3}, "b.c: expected the shape [], got [1]"),
        ({"a": 1, "b": "c", "d": 3}, "b: Expected `object | null`, got `str`"),
    ],
)
def test_a_missing_or_mistyped_field_is_named_and_fails_alone(event, message):
    good = [{"id": at, "a": at, "b": {"c": 2}, "d": 3} for at in range(20)]
    echo = record({"x": VECTOR}, fields={"x": ["a", "b.c", "d"]}, keep=["id", "b.e"])
    found = answers(echo, [*good, event | {"id": "bad"}, *good])
    bad = found.pop(20)
    assert bad["id"] == "bad" and bad["inference"]["error"]["message"].startswith(message)
    assert [one["inference"]["outputs"]["x"] for one in found] == [[at, 2, 3] for at in range(20)] * 2


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (b"", "empty"),
        (b"hello", "not a msgpack map or a JSON object"),
        (b'{"x": 1', "not a valid"),
        (b'{"kind": [ cut', "not a valid"),
        (b'{"x": "\\ud83d"}', "half of a surrogate pair"),
        (msgpack.packb({1: 2}), "key that is not text"),
        (b'{"x": NaN}', "no bare NaN"),
        (b'{"x": ' + b"[" * 100_000, "nested too deeply"),
        (b"\0\0\0\0\x01\x02", "no schema_registry"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_event_fails_even_with_a_filter(value, message):
    (found,) = outcomes(record({"x": "int8"}, filter={"kind.name": "payment"}), [value])
    assert message in found


def test_a_filter_skips_other_kinds_whatever_their_shape_or_age_and_tombstones_pass():
    echo = record({"x": "int8"}, filter={"meta.kind": ["pay", "refund"], "live": True})
    pay = {"meta": {"kind": "pay"}, "live": True, "x": 1}
    others = [pay | {"meta": {"kind": "login"}, "x": "no"}, pay | {"meta": "pay"}, pay | {"live": 1}, {}]
    events = [pay, *others, pay | {"meta": {"kind": ["pay"]}}, None, pay | {"meta": {"kind": "refund"}}, pay]
    old = Failure("expired", "too old")
    found = outcomes(echo, events, refused=dict.fromkeys([1, 6, 8], old))
    assert found == [{"x": 1}, *[b""] * 5, None, {"x": 1}, "too old"]


def test_a_filters_bare_words_are_text_unless_json_would_read_them_otherwise():
    text = DOUBLER.replace("{workflow: double}", "{workflow: double, codec: record, keep: [on], filter: {a: %s}}")
    spec = Service.from_string("name: s" + text % "[NO, 0123, 2030-01-31, True, -7, 1.50, null]").endpoint("main").spec
    assert (spec.keep, spec.filter["a"]) == (["on"], ("NO", "0123", "2030-01-31", True, -7, 1.5, None))


def test_a_default_that_every_event_gets_is_reported_once(caplog):
    echo = record({"x": VECTOR}, fields={"x": [{"field": name, "default": 0} for name in ("rare", "typo", "usual")]})
    for events in ([{"rare": 0}], [{"usual": 1}] * 100, [{}] * 100):
        answers(echo, events)
    assert [one.fields for one in caplog.records] == [["typo"]]


def test_odd_values_neither_raise_nor_take_long():
    echo = record({"x": "int64"}, filter={"a.b": None}, fields={"x": {"field": "x", "from_text": True}})
    extension, deep = msgpack.packb({"a": {"b": msgpack.ExtType(1, b"a")}}), b'{"x":%s}' % (b"[" * 800 + b"]" * 800)
    skipped, nested, absent = outcomes(echo, [extension, deep, {"a": [], "x": "1"}])
    assert (skipped, absent) == (b"", {"x": 1}) and nested.startswith("x: ")


def test_a_default_is_the_same_in_either_encoding():
    echo = record({"x": VECTOR}, fields={"x": {"field": "x", "default": ["Infinity", 1, 2]}})
    assert outcomes(echo, [{}, msgpack.packb({})]) == [{"x": ["Infinity", 1, 2]}, {"x": [math.inf, 1, 2]}]


def test_an_events_own_inference_is_never_overwritten_in_silence():
    event = {"x": 1, "inference": "earlier"}
    assert "set inference_field" in outcomes(record({"x": "int8"}, keep="all"), [event])[0]
    (result,) = answers(record({"x": "int8"}, keep="all", inference_field="second"), [event])
    assert result["inference"] == "earlier" and result["second"]["outputs"] == {"x": 1}


def test_limits_hold():
    echo = record({"x": "str"}, {"limits": {"max_text_characters": 10, "max_request_bytes": 100}})
    long, large, fine = outcomes(echo, [{"x": "a" * 11}, {"x": "a", "pad": "a" * 100}, {"x": "a", "pad": "a" * 50}])
    assert "x: the text is longer" in long and "max_request_bytes" in large and fine == {"x": "a"}


VALUES = st.none() | st.booleans() | st.integers(-300, 300) | st.floats(allow_nan=False, allow_infinity=False)
VALUES |= st.sampled_from(["1", "pay", "", [1], {"c": 1}, {"c": None}])
EVENTS = st.fixed_dictionaries({}, optional=dict.fromkeys(("id", "a", "b", "d"), VALUES))


@given(st.lists(st.none() | st.binary(max_size=6) | EVENTS.map(msgpack.packb) | EVENTS.map(json.dumps).map(str.encode)))
def test_an_answer_never_depends_on_its_neighbours(values):
    assert MIXED(values) == [MIXED([value])[0] for value in values]


MIXED = record(
    {"x": {"dtype": "float32", "shape": [2]}},
    fields={"x": [{"field": "a", "default": 0, "from_text": True}, {"field": "b.c", "default": 1}]},
    filter={"d": [None, "pay", True]},
)


def test_a_row_that_fails_in_an_op_keeps_its_fields():
    events = [None, {"id": 1, "x": 1}, {"id": 2, "x": 2}]
    _, failed, passed = answers(record({"x": "int8"}), events, failing_rows={0: Failure("op_failed", "no", "n")})
    error = {"code": "op_failed", "message": "no", "op": "n"}
    assert failed == {"id": 1, "inference": {"variant": "default", "error": error}}
    assert (passed["id"], passed["inference"]["outputs"]) == (2, {"x": 2})


@pytest.mark.parametrize(
    ("endpoint", "message"),
    [
        ({"keep": None}, "keep"),
        ({"keep": ["inference"]}, "set inference_field"),
        ({"fields": {"y": "a"}}, 'no input "y"'),
        ({"fields": {"x": ["a", "b"]}}, "2 fields can't fill an input of float64[3]"),
        ({"fields": {"x": ["a", "b", {"field": "c", "default": "none"}]}}, "the default of c: expected a number"),
        ({"fields": {"x": {"field": "a", "defualt": 1}}}, 'did you mean "default"'),
        ({"fields": {"x": "a..b"}}, "such as amount or payload.body"),
        ({"reply_topics": ["t"]}, "goes with codec: native"),
        ({"codec": "native"}, "keep goes with codec: record"),
        ({"start": "yesterday"}, "expected earliest, latest, or a time"),
    ],
)
def test_a_mistake_in_the_endpoint_is_named_with_its_line(endpoint, message):
    with pytest.raises(ServiceError, match=r"<service>:\d+: ") as caught:
        record({"x": VECTOR}, **endpoint)
    assert message in str(caught.value)


def with_schema(*fields):
    listed = [{"name": name, "type": kind} for name, kind in fields]
    schema = json.dumps({"type": "record", "name": "E", "fields": listed})
    echo = record({"x": "float64"}, {"schema_registry": {"url": "http://localhost"}}, keep="all")
    echo.codec.schemas.learn(7, "AVRO", [schema])
    return echo, schema


def test_avro_values_come_back_as_they_were_stored():
    money = {"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 2}
    moment = {"type": "long", "logicalType": "timestamp-millis"}
    echo, schema = with_schema(("x", money), ("at", moment), ("raw", "bytes"), ("f", "double"), ("none", "null"))
    price, stream = Decimal("123456789012345678901234567890123456.70"), io.BytesIO()
    plain = avro.schema.parse(schema.replace("logicalType", "note"))
    event = {"x": int(str(price).replace(".", "")).to_bytes(16), "at": 2**62, "raw": b"\xff", "f": -math.inf}
    avro.io.DatumWriter(plain).write(event | {"none": None}, avro.io.BinaryEncoder(stream))
    whole = b"\0\0\0\0\x07" + stream.getvalue()
    good, short, long = echo([whole, whole[:-1], whole + b"\0"])
    assert good.startswith(f'{{"x":{price},"at":{2**62},"raw":"/w==","f":"-Infinity","none":null,'.encode())
    assert json.loads(good)["inference"]["outputs"] == {"x": float(price)}
    assert b"schema 7: the event does not follow it" in short and b"longer than it allows" in long


def test_avro_that_could_take_without_end_is_refused():
    echo, _ = with_schema(("x", {"type": "array", "items": {"type": "record", "name": "N", "fields": []}}))
    assert "take no bytes" in outcomes(echo, [b"\0\0\0\0\x07\xfe\xff\xff\xff\xff\x7f"])[0]
    echo, _ = with_schema(("x", {"type": "bytes", "logicalType": "decimal", "precision": 9}))
    assert "OverflowError" in outcomes(echo, [b"\0\0\0\0\x07\x80\x80\x40" + b"\x01" * (1 << 19)])[0]
    assert echo.codec.schemas.missing([b"\0\xff\xff\xff\xff junk", b"\0\0\0\0\x08"]) == [8]
    echo, _ = with_schema(("x", ["null", "E"]))
    assert "RecursionError" in outcomes(echo, [b"\0\0\0\0\x07" + b"\x02" * 500_000])[0]
