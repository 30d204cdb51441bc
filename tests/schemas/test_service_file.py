import json

import jsonschema
import pytest
import yaml

from headrace.schemas.errors import ServiceError
from headrace.schemas.service.service import Service
from tests.support.processes import ROOT, headrace

BASE = """\
name: shop
workflows:
  score:
    inputs:
      x: {dtype: float32, shape: [4]}
    nodes:
      unit: {op: normalize, reads: request}
    outputs: {y: unit.y}
endpoints:
  score:
    workflow: score
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, encoding="utf-8"):
        (tmp_path / "s.yaml").write_bytes(text.encode(encoding))
        return Service.from_file("s.yaml")

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "kafak: {}", 's.yaml:12: unknown key "kafak"; did you mean "kafka"?'),
        (
            BASE + "    batch: {max_row: 3}",
            's.yaml:12: unknown key "endpoints.score.batch.max_row"; did you mean "max_rows"?',
        ),
        (
            BASE.replace("shape", "Shape"),
            's.yaml:5: unknown key "workflows.score.inputs.x.Shape"; did you mean "shape"?',
        ),
        (BASE.replace("outputs", "output"), 's.yaml:8: unknown key "workflows.score.output"; did you mean "outputs"?'),
        (BASE + "  score: {}", 's.yaml:12: duplicate key "score", first on line 10'),
        (BASE.replace("float32", "flaot32"), 'unknown type "flaot32"; did you mean "float32"?'),
        (
            BASE.replace("[4]", "[-1, -1]"),
            "s.yaml:5: workflows.score.inputs.x: a shape holds positive sizes and at most one -1",
        ),
        (BASE.replace("workflow: score", "workflow: scor"), 's.yaml:11: no workflow "scor"; did you mean "score"?'),
        (
            BASE.replace("workflow: score", "timeout_ms: 5"),
            's.yaml:10: variant "default" of endpoint "score" names no workflow',
        ),
        (BASE + "kafka: {brokers: '${NOT_SET}'}", "s.yaml:12: kafka.brokers: the variable NOT_SET is not set"),
        (BASE + "kafka: {brokers: 'http://a:1'}", "s.yaml:12: kafka.brokers: expected HOST:PORT"),
        (BASE + "\tkafka: {}", "s.yaml:12: not valid YAML"),
        (BASE + "plugins: !!python/object/apply:os.getcwd x", "s.yaml:12: not valid YAML"),
        (BASE + "plugins: &a [*a]", "nested more than 40 deep"),
        (BASE + "plugins: " + "[" * 5000, "nested more than 40 deep"),
        (BASE.replace("name: shop\n", ""), '"name" is required'),
        ("", "s.yaml: the file: expected a mapping"),
        (
            BASE + "    topics: {results: shop.score.requests}",
            's.yaml:12: the topic "shop.score.requests" already holds the requests',
        ),
        (
            BASE + "    variants: {a: {partitions: 0-2}, b: {partitions: [2]}}",
            'variants "a" and "b" both tag partition 2',
        ),
        (BASE + "    variants: {a: {}, b: {}}", 'variants "a" and "b" have nothing to choose by'),
        (BASE + "    variants: {a: {weight: 0}, b: {weight: 0}}", "s.yaml:12: all weights are zero: a, b"),
        (BASE + "    variants: {a: {weight: 9, partitions: 0}, b: {partitions: 1}}", "give both a weight or neither"),
        (BASE + "    variants: {a: {match: {x: y}}, b: {match: {x: z}}}", "one of them must take any request"),
        (BASE + "    variants: {a: {match: {country: no}}}", 'quote words such as "no"'),
        (BASE + "    variants: {a: {}, a: {}}", 'duplicate key "a"'),
        (BASE + "    variants: {main: {}, b: {shadows: mian}}", 'no variant "mian" to shadow; did you mean "main"?'),
        (BASE + "    variants: {a: {}, b: {shadows: a, weight: 1}}", "takes no weight"),
        (BASE + "    variants: {a: {partitions: 1, client: {hedge_ms: 5}}}", "needs two partitions"),
        (BASE + "    reply_topics: [shop.score.requests]", "already holds the requests"),
        (BASE + "    variants: {a: {partitions: 4-1}}", '"4-1" is not a partition or a range'),
    ],
    ids=lambda value: value[-40:],
)
def test_a_mistake_is_named_with_its_file_and_line(load, text, message):
    with pytest.raises(ServiceError) as raised:
        load(text)
    assert message in str(raised.value)


def test_variables_are_filled_in_and_stay_text(load, monkeypatch):
    monkeypatch.setenv("SOURCE", "a: {b} # c")
    monkeypatch.setenv("EMPTY", "")
    file = load(BASE + "models:\n  m:\n    source: $${X}${SOURCE}\n    max_rows: ${EMPTY:-7}").file
    assert (file.models["m"].source, file.models["m"].max_rows) == ("${X}a: {b} # c", 7)


def test_defaults_merge_key_by_key_and_tags_pick_variants(load):
    endpoint = load(
        BASE
        + """\
    defaults: {timeout_ms: 9, batch: {max_rows: 5, max_wait_ms: 2}}
    variants:
      stable: &stable {partitions: "0-1, 4", batch: {max_rows: 6}}
      canary: {<<: *stable, partitions: [2], timeout_ms: 1}
"""
    ).endpoints["score"]
    assert [(one.timeout_ms, one.batch.max_rows, one.batch.max_wait_ms) for one in endpoint.variants] == [
        (9, 6, 2),
        (1, 6, 2),
    ]
    served = [[one.name for one in endpoint.variants_on(partition)] for partition in range(5)]
    assert served == [["stable"], ["stable"], ["canary"], [], ["stable"]]
    assert endpoint.topics == tuple(f"shop.score.{role}" for role in ("requests", "results", "timings", "dead-letters"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(BASE.replace("\n", "\r\n"), encoding).file == load(BASE).file


def test_the_json_schema_takes_real_files_and_refuses_a_misspelling():
    schema = json.loads(headrace("schema").stdout)
    for path in ROOT.glob("worker/data/*/service.yaml"):
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    jsonschema.validate(yaml.safe_load(BASE + "    variants: {a: {partitions: 0-2}, b: {partitions: [3]}}"), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(BASE.replace("reads", "read")), schema)


@pytest.mark.parametrize("second", ["weight: 1", "shadows: a"])
def test_variants_that_read_the_same_bytes_need_the_same_inputs(load, second):
    other = "  wide: {inputs: {x: float64}, nodes: {n: {op: o, reads: request}}, outputs: {y: n.y}}\nendpoints:"
    with pytest.raises(ServiceError, match='"a" and "b" read the same requests'):
        load(BASE.replace("endpoints:", other) + f"    variants: {{a: {{weight: 1}}, b: {{workflow: wide, {second}}}}}")
