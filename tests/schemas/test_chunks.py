"""A batch that is decoded in chunks gives the results of one that is decoded whole."""

import json

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.schemas.chunks import decode_in_chunks
from headrace.schemas.errors import Failure
from headrace.schemas.requests import Messages
from tests.support.codecs import Echo

INPUTS = {"x": {"dtype": "float32", "shape": [-1]}, "text": "str"}
ENDPOINTS = {
    "native": {"codec": "native"},
    "record": {"codec": "record", "keep": ["id"], "filter": {"kind": ["sale"]}},
    "oip": {"codec": "oip"},
}


def message(codec, at, form):
    inputs = {"x": "wrong" if form == "mistyped" else [at] * (1 + at % 3), "text": f"t{at}"}
    content = {} if form == "no id" else {"id": str(at)}
    if codec == "oip":
        x = {"name": "x", "shape": [1, len(inputs["x"])], "datatype": "FP32", "data": inputs["x"]}
        content["inputs"] = [x, {"name": "text", "shape": [1], "datatype": "BYTES", "data": [inputs["text"]]}]
        content |= {"outputs": [{"name": "x"}]} if form == "special" else {}
    elif codec == "record":
        content |= inputs | {"kind": "refund" if form == "special" else "sale"}
    else:
        content |= {"inputs": inputs} | ({"outputs": ["x"]} if form == "special" else {})
        content |= {"traced": {"trace": True}, "reply": {"reply_to": "replies"}}.get(form, {})
    encoded = msgpack.packb(content) if form == "msgpack" else json.dumps(content).encode()
    return {"tombstone": None, "cut": encoded[:-3]}.get(form, encoded)


FORMS = ["json", "msgpack", "no id", "mistyped", "special", "tombstone", "cut", "refused", "traced", "reply"]


@pytest.mark.parametrize("codec", ENDPOINTS)
@given(st.lists(st.sampled_from(FORMS), min_size=2, max_size=12), st.integers(1, 4))
def test_where_chunks_end_changes_no_result(codec, forms, size):
    values = [message(codec, at, form) for at, form in enumerate(forms)]
    refused = {at: Failure("expired", f"number {at}") for at, form in enumerate(forms) if form == "refused"}
    echo = Echo(INPUTS, ENDPOINTS[codec])
    assert echo(values, refused, chunk=size) == echo(values, refused, chunk=len(values))


def test_each_request_keeps_its_own_key_and_reply_topic():
    def decoded(codec, forms, labels=()):
        values = [message(codec, at, form) for at, form in enumerate(forms)]
        decode = Echo(INPUTS, ENDPOINTS[codec]).decoder.decode
        return decode_in_chunks(decode, Messages(values, list, 0, labels=labels), 2)

    assert decoded("native", ["json", "json", "json", "reply", "json"]).reply_to == {3: "replies"}
    assert decoded("oip", ["json"] * 5, [(key, None) for key in "abcde"]).ids == list("abcde")
