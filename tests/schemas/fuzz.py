"""Coverage-guided fuzzing of the decoders of requests, results and dead letters. Arguments go to libFuzzer.

An exception, a call of over 5 s, or more than 1 GB of memory fails the run.
"""

import json
import math
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import atheris
import msgpack
import msgspec
import numpy as np

with atheris.instrument_imports(include=["headrace"]):
    from headrace.schemas.codecs.native.request_decoder import RequestDecoder, Split
    from headrace.schemas.codecs.native.results import UNREADABLE, Answers, ResultEncoder, decode_result
    from headrace.schemas.limits import LimitsSpec
    from headrace.schemas.requests import Messages
    from headrace.schemas.service.workflow_spec import WorkflowSpec
    from headrace.schemas.timings import Timings
    from headrace.worker.publishing.dead_letters import DeadLetter
    from tests.support.variants import variant

#: Each input's type, and a row of it.
INPUTS = [
    ({"dtype": "float32", "shape": [2]}, [1.5, 2]),
    ({"dtype": "int64", "shape": [-1]}, [1, 2, 3]),
    ({"dtype": "uint8", "shape": [2, -1]}, [[1], [2]]),
    ({"dtype": "bool"}, True),
    ({"dtype": "str"}, "text"),
    ({"dtype": "bytes"}, "AAAA"),
    ({"dtype": "float16", "shape": [-1], "shared": True}, [0.5]),
]
LIMITS = [
    LimitsSpec(),
    LimitsSpec(max_request_bytes=300, max_rows=5, max_elements=40, max_depth=5, max_text_characters=9),
]


def codecs(kind, limits):
    spec = WorkflowSpec(inputs={"x": kind}, nodes={"n": {"op": "o", "reads": "request"}}, outputs={"x": "n.y"})
    return RequestDecoder(spec, variant("blue"), ("replies",), limits), ResultEncoder(["x"], "blue", {}, {})


CODECS = [codecs(kind, limits) for limits in LIMITS for kind, _ in INPUTS]
NEIGHBOURS = [json.dumps({"id": "neighbour", "inputs": {"x": row}}).encode() for _, row in INPUTS]


def answer(choice, values):
    decoder, encoder = CODECS[choice % len(CODECS)]
    requests = decoder.decode(Messages(values, lambda wanted: [""] * len(wanted), 1000))
    timings = Timings("b", "s", "e", "blue", "w", "w", requests.ids, 0, 0, [], [])
    return encoder.encode(requests, Answers(requests.columns, np.arange(len(requests.owners)), {}, timings))


ALONE = [answer(choice, [NEIGHBOURS[choice % len(INPUTS)]])[0] for choice in range(len(CODECS))]


def one_input(data):
    """Its first byte picks the workflow. The request must get an answer, and leave its neighbours' unchanged."""
    choice, value = (data or b"\0")[0] % len(CODECS), data[1:]
    neighbour = NEIGHBOURS[choice % len(INPUTS)]
    with suppress(Split):
        before, own, *_, after = answer(choice, [neighbour, *[value] * 3, neighbour])
        assert before == after == ALONE[choice] and [own] == answer(choice, [value])
        result = json.loads(own) if own.startswith(b"{") else msgpack.unpackb(own)
        assert ("error" in result) != ("outputs" in result)
        limits, made = LIMITS[choice // len(INPUTS)], result.get("outputs", {}).get("x")
        assert "error" in result or len(value) <= limits.max_request_bytes
        if isinstance(made, dict) and not INPUTS[choice % len(INPUTS)][0].get("shared"):
            assert math.prod(made["shape"]) <= limits.max_elements
    CODECS[choice][0].identify(Messages([value], lambda wanted: [""] * len(wanted), 1000))
    with suppress(*UNREADABLE):
        decode_result(value)
    headers = [(f"headrace-{name}", b"1") for name in ("topic", "partition", "timestamp", "variant", "code", "id")]
    record = SimpleNamespace(value=value, headers=[*headers, ("headrace-offset", value[:1])])
    if letter := DeadLetter.read(record):
        letter.resent(record, "green")
    DeadLetter(record, {"topic": "t", "timestamp": "1", "id": "a"}, 0, 0).resent(record, "green")


def seeds():
    options = {"id": "a", "outputs": ["x"], "deadline": 2000, "trace": True, "variant": "blue", "reply_to": "replies"}
    for choice, (kind, row) in enumerate(INPUTS * len(LIMITS)):
        forms = [({"x": row}, options), ({"x": [row, row]}, {"rows": 2})]
        if kind["dtype"] not in ("str", "bytes"):
            array = np.array(row, kind["dtype"])
            tensor = {"dtype": kind["dtype"], "shape": array.shape, "data": array.ravel().tolist()}
            cut = [0, array.size]
            forms += [
                ({"x": array.tobytes()}, {}),
                ({"x": tensor}, {}),
                ({"x": tensor | {"offsets": cut}}, {"rows": 1}),
            ]
        for inputs, fields in forms:
            for encode in (msgspec.msgpack.encode, msgspec.json.encode):
                yield bytes([choice]) + encode({"inputs": inputs} | fields)
        yield bytes([choice]) + answer(choice, [msgpack.packb({"inputs": {"x": row}})])[0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        caps = ["-timeout=5", "-rss_limit_mb=1024", "-max_len=4096", f"-artifact_prefix={tempfile.gettempdir()}/"]
        atheris.Setup([sys.argv[0], corpus, *caps, *sys.argv[1:]], one_input)
        atheris.Fuzz()
