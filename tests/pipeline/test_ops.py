"""The op API and the built-in ops, through `Pipeline`."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.pipeline import HeadraceError, Pipeline, Ragged, RequestError, ServiceError
from headrace.pipeline.running.executor import Executor
from headrace.schemas.service.service import Service
from tests.engines import services
from tests.support import minilm, models


def single(op="mine", x="{dtype: float32, shape: [2]}", config="{}"):
    return f"""
    workflows:
      main:
        inputs: {{x: {x}}}
        nodes: {{first: {{op: {op}, reads: request, config: {config}}}}}
        outputs: {{y: first.y}}
    """


def mine(body, more=""):
    return f"""
@register("mine")
class Mine(Op):
    def process(self, batch):
        x = batch["x"]
        {body}
{more}"""


def test_an_op_gets_its_typed_config_and_its_marks_are_timed(write_service):
    ops = """
from dataclasses import dataclass
@dataclass(frozen=True)
class Config:
    factor: float
    offset: int = 1
@register("mine")
class Mine(Op[Config]):
    def process(self, batch):
        batch.mark("start")
        batch.count(np.int64(7), np.int8(2))
        return {"y": batch["x"] * self.config.factor + self.config.offset}
"""
    with Pipeline.from_file(write_service(single(config="{factor: '2'}"), ops), "main") as run:
        assert run({"x": [[1, 2]]})["y"].tolist() == [[3, 5]]
    (timing,) = run.timings
    assert timing.start_ns <= timing.marks["start"] <= timing.end_ns and timing.counts == {"7": 2}


LIFECYCLE = """
import threading
@register("mine")
class Mine(Op):
    def setup(self, resources):
        self.log, self.thread = resources.path("log"), threading.get_ident()
        if self.log.read_text().count("up") == int(os.environ["FAIL_AT"]):
            raise OSError("no more")
        self.log.write_text(self.log.read_text() + "up ")
    def process(self, batch):
        return {"y": np.full(batch.rows, self.thread == threading.get_ident())}
    def teardown(self):
        with self.log.open("a") as log:
            log.write("down ")
"""


def test_each_thread_sets_up_and_tears_down_its_own_instance(write_service, tmp_path, monkeypatch):
    file, threads = write_service(single(), LIFECYCLE, worker={"threads": 3}), threading.active_count()
    monkeypatch.setenv("FAIL_AT", "9")
    (tmp_path / "log").touch()
    with Pipeline.from_file(file, "main") as run:
        assert run({"x": np.zeros((20_000, 2))})["y"].all()
    assert (tmp_path / "log").read_text() == "up up up down down down "

    monkeypatch.setenv("FAIL_AT", "2")
    (tmp_path / "log").write_text("")
    with pytest.raises(HeadraceError, match=r'node "first" failed in setup: OSError: no more \(ops.py:\d+\)'):
        Pipeline.from_file(file, "main")
    assert (tmp_path / "log").read_text() == "up up down down "
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    ("kind", "value", "write"),
    [
        ("float32", np.zeros(2, np.float32), "x[0] = 1"),
        ("float32", np.zeros(2, np.float32), "x.setflags(write=True)"),
        ("{dtype: int8, shape: [-1]}", [[1], [2, 3]], "x.values[0] = 9"),
        ("{dtype: int8, shape: [-1]}", [[1], [2, 3]], "x.offsets.flags.writeable = True"),
        ("str", ["a", "b"], "x[0] = 'c'"),
    ],
)
def test_an_edge_cannot_be_written(write_service, kind, value, write):
    file = write_service(single(x=kind), mine(f"{write}; return {{'y': x}}"))
    with Pipeline.from_file(file, "main") as run, pytest.raises(RequestError, match=r"read-only|WRITEABLE|assignment"):
        run({"x": value})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return x", "must return a dict"),
        ("return {'z': x}", r"outputs, \['y'\]; got \['z'\]"),
        ("return {'y': x[:0]}", "expected 1 rows, got 0"),
        ("return {'y': [{}] * len(x)}", "expected an array with rows first"),
        ("return {'y': ['\\ud800'] * len(x)}", "surrogates"),
        ("batch.reject([0], 'no')", "one boolean for each"),
        ("batch.reject(x[:, 0] > 0, 'no', code='mine')", "not 'mine'"),
        ("raise SystemExit(3)", "SystemExit: 3"),
    ],
)
def test_an_ops_wrong_return_is_explained(write_service, body, message):
    with (
        Pipeline.from_file(write_service(single(), mine(body)), "main") as run,
        pytest.raises(RequestError, match=message),
    ):
        run({"x": [[1, 2], [3, 4]]})


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        (mine("pass").replace("def process", "def proces"), "needs a method process"),
        (mine("pass", "    async def setup(self, resources): pass"), "async only where process is"),
        ("class C: pass" + mine("pass").replace("(Op)", "(Op[C])"), "C, the config of Mine, needs @dataclass"),
        (mine("pass", "    output_types = lambda *_: {'y': 'int64'}"), "must give a ColumnType"),
    ],
    ids=["misspelt", "async", "config", "types"],
)
def test_an_op_that_could_never_work_is_refused_at_start(write_service, ops, message):
    with pytest.raises(ServiceError, match=message):
        Pipeline.from_file(write_service(single(), ops), "main")


def test_a_result_survives_an_op_that_reuses_its_buffer(write_service):
    ops = mine("self.out[:] = x; return {'y': self.out}", "    out = np.zeros((1, 2))")
    with Pipeline.from_file(write_service(single(), ops), "main") as run:
        first, _ = run({"x": [[1, 2]]}), run({"x": [[3, 4]]})
    assert first["y"].tolist() == [[1, 2]]


def test_each_failing_row_fails_alone_and_the_rest_keep_their_own_answers(write_service, tmp_path):
    ops = """
@register("picky")
class Picky(Op):
    def process(self, batch):
        x = batch["x"]
        batch.reject(x % 7 == 3, "three")
        if (x % 11 == 5).any():
            raise KeyError("five")
        return {"y": x + 1}
@register("pair")
class Pair(Op):
    def process(self, batch):
        return {"y": np.stack([batch["a"], batch["b"]], axis=1)}
"""
    text = """
    workflows:
      main:
        inputs: {x: int64}
        nodes:
          a: {op: picky, reads: request}
          b: {op: picky, reads: {x: a.y}}
          both: {op: pair, reads: {a: request.x, b: b.y}}
        outputs: {y: both.y}
    """

    def fate(x):
        for node, value in (("a", x), ("b", x + 1)):
            if value % 7 == 3 or value % 11 == 5:
                return node, "bad_request" if value % 7 == 3 else "op_failed"
        return [x, x + 2]

    with Executor.of_workflow(Service.from_file(write_service(text, ops)), "main") as executor:

        @given(st.lists(st.integers(0, 100), min_size=1, max_size=40))
        def check(xs):
            outcome = executor.submit("main", {"x": np.array(xs)}, len(xs)).result()
            got = {row: (failure.op, failure.code) for row, failure in outcome.failures.items()}
            got |= zip(outcome.rows.tolist(), outcome.columns["y"].tolist() if outcome.columns else [], strict=True)
            assert got == dict(enumerate(map(fate, xs)))

        check()


def test_engines_take_what_an_op_with_no_declared_types_returns(write_service, tmp_path):
    models.scorer(tmp_path / "scorer.onnx")
    text = """
    models: {scorer: {source: scorer.onnx}}
    workflows:
      main:
        inputs: {x: float32}
        nodes:
          wide: {op: mine, reads: request}
          unit: {op: normalize, reads: {x: wide.y}}
          scorer: {op: infer, reads: {x: unit.y}, config: {model: scorer}}
        outputs: {score: scorer.score}
    """
    with Pipeline.from_file(write_service(text, mine("return {'y': np.outer(x, np.ones(32))}")), "main") as run:
        scores = run({"x": [2, -3]})["score"]
    np.testing.assert_allclose(scores, models.scores(np.outer([1, -1], np.full(32, 32**-0.5))), atol=1e-6)


def test_normalize_copes_with_zero_tiny_and_huge_vectors(write_service):
    with Pipeline.from_file(write_service(single("normalize")), "main") as run:
        made = run({"x": [[3, 4], [0, 0], [3e-25, 4e-25], [3e25, -4e25]]})["y"]
    np.testing.assert_allclose(made, [[0.6, 0.8], [0, 0], [0.6, 0.8], [0.6, -0.8]], rtol=1e-6)


def test_mean_pool_ignores_whatever_lies_under_the_mask(write_service):
    text = single("mean_pool", "{dtype: float32, shape: [-1, 1]}, mask: {dtype: bool, shape: [-1]}")
    x = Ragged(np.float32([[1], [np.nan], [3], [7]]), np.array([0, 3, 4]))
    with Pipeline.from_file(write_service(text), "main") as run:
        assert run({"x": x, "mask": [[1, 0, 1], [0]]})["y"].tolist() == [[2], [0]]
        with pytest.raises(RequestError, match="differ in length"):
            run({"x": x, "mask": [[1, 0], [0]]})


def test_long_text_is_cut_and_counted_where_max_length_is_set(write_service, tiny_bert):
    with Pipeline.from_file(write_service(services.embedder(tiny_bert)), "main") as run:
        exact, cut = run({"text": ["the " * 98, "the " * 99]})["embedding"]
    assert run.timings[0].counts == {"truncated": 1}
    np.testing.assert_allclose(exact, cut, atol=1e-6)


def test_without_max_length_text_past_the_models_limit_is_too_large(write_service):
    with Pipeline.from_file(write_service(minilm.SERVICE.read_text().replace("max_length: 256", "")), "embed") as run:
        assert run({"text": ["the " * 510]})["embedding"].shape == (1, 384)
        with pytest.raises(RequestError, match=r'too_large in "tokens" at row 1: .* 512 tokens'):
            run({"text": ["short", "the " * 511]})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [({"x": "text"}, "expected a number, got text"), ({"y": [[1, 2]]}, 'unknown input "y"'), ({"x": []}, "no rows")],
)
def test_a_pipeline_checks_its_inputs(write_service, inputs, message):
    with (
        Pipeline.from_file(write_service(single("normalize")), "main") as run,
        pytest.raises(RequestError, match=message),
    ):
        run(inputs)
