"""Model versions and the result cache, through `Pipeline`."""

import shutil
import time

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from headrace.pipeline import Pipeline, RequestError, ServiceError
from tests.engines import services
from tests.engines.services import floats
from tests.simulation.machine import Machine
from tests.support import minilm, models

SERVICE = services.SCORER.replace("scorer.onnx", "scorer")
X = floats(5, 32)
SPOILERS = {
    "half copied": lambda path: path.write_bytes(models.scorer(path).read_bytes()[:3000]),
    "empty folder": lambda path: None,
    "another input": lambda path: models.save(path, "(float[n, 32] z) => (float[n, 32] score) {score = Relu(z)}"),
    "another width": lambda path: models.save(path, "(float[n, 8] x) => (float[n, 8] score) {score = Relu(x)}"),
    "another output": lambda path: models.save(path, "(float[n, 32] x) => (float[n, 32] y) {y = Relu(x)}"),
}


@pytest.fixture
def publish(tmp_path):
    """Version N has the weights of seed N."""

    def publish(number, write=None, folder="scorer"):
        (path := tmp_path / folder / str(number)).mkdir(parents=True, exist_ok=True)
        (write or (lambda file: models.scorer(file, seed=number)))(path / "model.onnx")

    return publish


def served(run):
    run.reload()
    scores = run({"x": X})["score"]
    np.testing.assert_allclose(scores, models.scores(X, seed=int(run.models["scorer"])), atol=5e-3)
    return run.models["scorer"]


def test_the_highest_version_is_served_and_removing_it_rolls_back(backend, write_service, publish, tmp_path):
    publish(2)
    with Pipeline.from_file(write_service(SERVICE), "main", backend) as run:
        machine = Machine.current
        held = machine and (len(machine.objects), len(machine.allocations))
        publish(10)
        publish(9)
        assert served(run) == "10"
        shutil.rmtree(tmp_path / "scorer/10")
        assert served(run) == "9"
        shutil.rmtree(tmp_path / "scorer")
        assert served(run) == "9"
        assert held == (machine and (len(machine.objects), len(machine.allocations)))


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=list(SPOILERS))
def test_a_bad_version_changes_nothing_is_reported_once_and_is_tried_again_when_it_changes(
    write_service, publish, caplog, spoil, tmp_path
):
    publish(1)
    publish(2, spoil)
    with Pipeline.from_file(write_service(SERVICE), "main", "onnxruntime") as run:
        assert served(run) == "1"
        publish(3, spoil)
        assert served(run) == served(run) == "1"
        assert [one.version for one in caplog.records if one.levelname == "ERROR"] == [2, 3]
        publish(3)
        assert served(run) == "3"
        (tmp_path / "scorer/3/model.onnx").write_text("overwritten")
        assert served(run) == "3"


def test_a_version_whose_weights_are_nan_is_refused(backend, write_service, publish):
    publish(1)
    with Pipeline.from_file(write_service(SERVICE), "main", backend) as run:
        graph = "(float[n, 32] x) => (float[n, 1] score) {score = MatMul(x, w)}"
        publish(2, lambda path: models.save(path, graph, w=np.full((32, 1), np.nan, np.float32)))
        assert served(run) == "1"
    with Pipeline.from_file(write_service(SERVICE), "main", backend) as restarted:
        assert served(restarted) == "1"


def test_a_model_that_takes_no_generated_inputs_still_starts_on_its_highest_version(write_service, publish):
    graph = "(float[n, 32] x) => (float[n, 32] score) {more = Sub(x, least) score = Log(more)}"
    for number in (2, 3):
        publish(number, lambda path: models.save(path, graph, least=np.float32(9000)))
    with Pipeline.from_file(write_service(SERVICE), "main") as run:
        assert not run({"x": np.full((1, 32), 9001)})["score"].any() and run.models == {"scorer": "3"}
    with pytest.raises(RuntimeError, match="closed"):
        run.reload()


def test_of_many_models_that_change_at_once_only_the_bad_ones_stay_behind(write_service, publish):
    names = "abcde"
    nodes = {name: {"op": "infer", "reads": "request", "config": {"model": name}} for name in names}
    workflow = {"inputs": {"x": {"dtype": "float32", "shape": [32]}}, "nodes": nodes}
    workflow["outputs"] = {name: f"{name}.score" for name in names}
    file = write_service("{}", models={name: {"source": name} for name in names}, workflows={"main": workflow})
    for name in names:
        publish(1, folder=name)
    with Pipeline.from_file(file, "main") as run:
        for name in names:
            publish(2, SPOILERS["another output"] if name in "bd" else None, name)
        run.reload()
        run({"x": X})
    assert run.models == dict(zip(names, "21212", strict=True))


def test_a_pinned_version_is_served_or_the_start_fails(write_service, publish):
    publish(1)
    publish(2)
    with Pipeline.from_file(
        write_service(SERVICE, models={"scorer": {"source": "scorer", "version": 1}}), "main"
    ) as run:
        assert served(run) == "1"
    with pytest.raises(ServiceError, match="no version 3"):
        Pipeline.from_file(write_service(SERVICE, models={"scorer": {"source": "scorer", "version": 3}}), "main")


def test_a_swap_of_symbolic_links_as_kubernetes_does_it_is_followed(write_service, publish, tmp_path):
    def swap(name, seed):
        publish(1, lambda path: models.scorer(path, seed), f"scorer/..{name}")
        (tmp_path / "scorer/..next").symlink_to(f"..{name}")
        (tmp_path / "scorer/..next").rename(tmp_path / "scorer/..data")

    swap("first", 1)
    (tmp_path / "scorer/1").symlink_to("..data/1")
    with Pipeline.from_file(write_service(SERVICE), "main") as run:
        swap("second", 7)
        shutil.rmtree(tmp_path / "scorer/..first")
        run.reload()
        np.testing.assert_allclose(run({"x": X})["score"], models.scores(X, seed=7), atol=1e-5)


def test_a_hub_source_pins_a_revision_and_reports_its_commit(write_service):
    commit = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx").split("/")[-3]
    for revision in ("main", commit):
        with Pipeline.from_file(
            write_service(minilm.SERVICE.read_text().replace("v2/onnx", f"v2@{revision}/onnx")), "embed"
        ) as run:
            run({"text": ["a"]})
        assert run.models == {"minilm": commit}


def test_an_op_runs_a_model_by_name_and_follows_its_versions(write_service, publish):
    ops = """
@register("mine")
class Mine(Op):
    outputs = ("score",)
    def setup(self, resources):
        self.model = resources.model("scorer")
    def process(self, batch):
        return self.model.run(batch)
"""
    publish(1)
    text = """workflows: {main: {inputs: {x: {dtype: float32, shape: [32]}},
        nodes: {a: {op: mine, reads: request}}, outputs: {score: a.score}}}"""
    with Pipeline.from_file(write_service(text, ops, models={"scorer": {"source": "scorer"}}), "main") as run:
        publish(2)
        assert served(run) == "2"


@pytest.mark.parametrize("table", ["rocksdb"], indirect=True)
def test_tables_close_in_reverse_also_when_the_start_fails_halfway(table, write_service, monkeypatch):
    from headrace.pipeline.tables.rocks_store import RocksReader

    table.load([1], [[1]])
    events, opened, closed = [], RocksReader.__init__, RocksReader.close
    monkeypatch.setattr(RocksReader, "__init__", lambda *own: opened(*own) or events.append(own[0]))
    monkeypatch.setattr(RocksReader, "close", lambda own: closed(own) or events.append(own))
    nodes = {name: {"op": "lookup", "reads": "request", "config": {"table": name[0]}} for name in ("a", "a2", "b", "c")}
    workflows = {"main": {"inputs": {"ids": "int64"}, "nodes": nodes, "outputs": {"y": "a.y"}}}
    tables = {"a": {"source": "table"}, "b": {"source": "table"}, "c": {"source": "absent"}}
    with pytest.raises(ServiceError, match='table "c": it has no version yet'):
        Pipeline.from_file(write_service("{}", tables=tables, workflows=workflows), "main")
    assert len(events) == 4 and events == events[::-1]


def rows_run(run):
    return sum(one.rows for one in run.timings if one.stage == 0)


def test_the_cache_answers_equal_rows_until_a_version_changes(write_service, publish):
    publish(1)
    with Pipeline.from_file(write_service(SERVICE, cache={"max_bytes": 1 << 20}), "main") as run:
        run({"x": X[1::2]})["score"][:] = 0
        assert (served(run), rows_run(run), served(run), rows_run(run)) == ("1", 3, "1", 0)
        publish(2)
        assert (served(run), rows_run(run)) == ("2", 5)


ECHO = """
@register("echo")
class Echo(Op):
    outputs = ("joined", "codes")
    def process(self, batch):
        batch.reject([os.environ.get("REJECT") == one for one in batch["a"]], "no")
        joined = [f"{a}|{b}" for a, b in zip(batch["a"], batch["b"])]
        return {"joined": joined, "codes": Ragged.from_rows([np.frombuffer(one.encode(), np.uint8) for one in joined])}
"""
PAIRS = """workflows: {main: {inputs: {a: str, b: str},
    nodes: {e: {op: echo, reads: request}}, outputs: {t: e.joined, c: e.codes}}}"""


def test_the_cache_keeps_inputs_and_wanted_outputs_apart_and_holds_no_errors(write_service, monkeypatch):
    with Pipeline.from_file(write_service(PAIRS, ECHO, cache={"max_bytes": 1 << 20}), "main") as run:
        assert run({"a": ["ab"], "b": ["c"]}, ["t"]) == {"t": ["ab|c"]}
        run({"a": ["ab"], "b": ["c"]})
        monkeypatch.setenv("REJECT", "a")
        with pytest.raises(RequestError, match="at row 1"):
            run({"a": ["ab", "a"], "b": ["c", "bc"]})
        monkeypatch.delenv("REJECT")
        made = run({"a": ["a", "ab"], "b": ["bc", "c"]})
    assert made["t"] == [row.tobytes().decode() for row in made["c"]] == ["a|bc", "ab|c"] and rows_run(run) == 1


def test_the_cache_is_bounded_in_bytes_and_in_time(write_service, monkeypatch):
    texts = [f"{number:01000}" for number in range(100)]
    with Pipeline.from_file(write_service(PAIRS, ECHO, cache={"max_bytes": 30_000, "ttl_s": 100}), "main") as run:

        def misses(some):
            run({"a": some, "b": [""] * len(some)})
            return rows_run(run)

        assert (misses(texts), misses(texts[-5:]), misses(texts[:80])) == (100, 0, 80)
        clock = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 101)
        assert misses(texts[75:80]) == 5
