"""What belongs together changes together: a model with its files, and with its tables."""

import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

from headrace.pipeline import Pipeline, ServiceError
from headrace.worker.commands import table as command
from tests.support import models

CLASSIFIER = """
models: {mood: {source: mood, max_rows: 4}}
worker: {threads: 2}
workflows:
  main:
    inputs: {text: str}
    nodes:
      tokens: {op: tokenize, reads: request, config: {tokenizer: "model://mood/tokenizer.json", max_length: 8}}
      mood: {op: infer, reads: tokens, config: {model: mood}}
      name: {op: labels, reads: {x: mood.y}, config: {file: "model://mood/labels.txt"}}
    outputs: {label: name.y}
"""
WORDS = ["good", "bad", "so-so"]


@pytest.fixture
def retrain(tmp_path):
    """Each version numbers its words and its labels in another order, and gives a word's own name as its label."""

    def publish(number, labels=True):
        (folder := tmp_path / "mood" / str(number)).mkdir(parents=True, exist_ok=True)
        words, names = np.roll(WORDS, number).tolist(), np.roll(WORDS, -number).tolist()
        tokenizer = Tokenizer(WordLevel({word: at for at, word in enumerate([*words, "?"])}, "?"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(folder / "tokenizer.json"))
        if labels:
            (folder / "labels.txt").write_text("\n".join(names))
        graph = "(int64[n, t] input_ids) => (int64[n] y) {id = Gather<axis = 1>(input_ids, zero) y = Gather(table, id)}"
        models.save(folder / "model.onnx", graph, zero=np.array(0), table=np.array([*map(names.index, words), 0]))

    return publish


def served(run):
    run.reload()
    for _ in range(6):
        assert run({"text": WORDS})["label"] == WORDS
    return run.models["mood"]


def test_a_new_version_brings_its_tokenizer_and_its_labels(backend, write_service, retrain, tmp_path):
    retrain(1)
    with Pipeline.from_file(write_service(CLASSIFIER), "main", backend) as run:
        retrain(2)
        assert served(run) == "2"
        retrain(3, labels=False)
        assert served(run) == "2"
        retrain(3)
        assert served(run) == "3"
        shutil.rmtree(tmp_path / "mood/3")
        assert served(run) == "2"


def test_a_start_steps_back_from_a_version_that_lacks_a_file(write_service, retrain):
    retrain(1)
    retrain(2, labels=False)
    with Pipeline.from_file(write_service(CLASSIFIER), "main") as run:
        assert served(run) == "1"


def test_files_outside_the_folder_are_read_again_when_a_version_changes(write_service, retrain, tmp_path):
    def publish(number):
        retrain(number)
        for name in ("tokenizer.json", "labels.txt"):
            shutil.copy(tmp_path / f"mood/{number}" / name, tmp_path)

    publish(1)
    with Pipeline.from_file(write_service(CLASSIFIER.replace("model://mood/", "")), "main") as run:
        publish(2)
        (tmp_path / "labels.txt").write_text("half\n\nwritten")
        assert served(run) == "1"
        shutil.copy(tmp_path / "mood/2/labels.txt", tmp_path)
        assert served(run) == "2"


OWN_LABELS = """
@register("own")
class Own(Op):
    def setup(self, resources):
        self.log = resources.path("log")
        self.names = resources.path(os.environ["LABELS"]).read_text().split()
        self.note("up")
    def process(self, batch):
        return {"y": [self.names[at] for at in batch["x"]]}
    def teardown(self):
        self.note("down")
    def note(self, event):
        with self.log.open("a") as log:
            print(event, file=log)
"""


@pytest.mark.parametrize(("source", "events"), [("model://mood/", ["up", "up", "down", "down"]), ("mood/2/", [])])
def test_a_users_op_is_set_up_again_only_for_a_models_file(
    write_service, retrain, tmp_path, monkeypatch, source, events
):
    monkeypatch.setenv("LABELS", f"{source}labels.txt")
    (log := tmp_path / "log").touch()
    retrain(2)
    text = CLASSIFIER.replace("op: labels", "op: own").replace(', config: {file: "model://mood/labels.txt"}', "")
    with Pipeline.from_file(write_service(text, OWN_LABELS), "main") as run:
        # Version 5 has version 2's labels.
        retrain(number := 3 if events else 5)
        assert served(run) == str(number) and log.read_text().split() == ["up", "up", *events]


@pytest.mark.parametrize(
    ("address", "message"),
    [("mod/labels.txt", 'did you mean "mood"'), ("mood/../1/labels.txt", "inside that model's"), ("mood", "NAME/FILE")],
)
def test_a_wrong_model_address_is_explained(write_service, retrain, address, message):
    retrain(1)
    with pytest.raises(ServiceError, match=message):
        Pipeline.from_file(write_service(CLASSIFIER.replace("mood/labels.txt", address)), "main")


class Ranker:
    """Version N of the table holds N, and version N of the model subtracts N."""

    def __init__(self, table, write_service, folder, **sections):
        nodes = {
            "find": {"op": "lookup", "reads": "request", "config": {"table": table.name}},
            "rank": {"op": "infer", "reads": {"x": "find.y"}, "config": {"model": "ranker"}},
        }
        workflows = {"main": {"inputs": {"ids": "int64"}, "nodes": nodes, "outputs": {"y": "rank.y"}}}
        sections |= {"tables": {table.name: {"source": table.source}}, "workflows": workflows}
        self.file = write_service("models: {ranker: {source: ranker}}", **sections)
        self._table, self._folder = table.name, folder

    def add_model(self, number, body="y = Sub(x, own)"):
        (path := self._folder / f"ranker/{number}").mkdir(parents=True, exist_ok=True)
        models.save(path / "model.onnx", f"(float[n, 1] x) => (float[n, 1] y) {{{body}}}", own=np.float32(number))

    def add_table(self, number):
        np.save(self._folder / "rows.npy", [[number]])
        command.load(self.file, self._table, self._folder / "rows.npy", "float32", None, False, False, number)

    def served(self, run):
        run.reload()
        assert run({"ids": [0]})["y"].item() == 0
        (version,) = {*run.models.values(), *run.tables.values()}
        return int(version)

    def after_a_restart(self):
        with Pipeline.from_file(self.file, "main") as run:
            return self.served(run)


def test_a_model_and_its_table_wait_for_each_other(table, write_service, tmp_path):
    ranker = Ranker(table, write_service, tmp_path, together=[["ranker", table.name]])
    ranker.add_model(1)
    ranker.add_table(1)
    with Pipeline.from_file(ranker.file, "main") as run:
        ranker.add_model(2)
        assert ranker.served(run) == ranker.after_a_restart() == 1
        ranker.add_table(2)
        assert ranker.served(run) == 2
        ranker.add_table(7)
        assert ranker.served(run) == ranker.after_a_restart() == 2
        ranker.add_model(7, "zero = Sub(x, x) y = Div(zero, zero)")
        assert ranker.served(run) == ranker.after_a_restart() == 2
        ranker.add_model(7)
        assert ranker.served(run) == 7
        shutil.rmtree(tmp_path / "ranker/7")
        ranker.add_table(8)
        ranker.add_table(9)
        assert ranker.served(run) == ranker.after_a_restart() == 2
    # Version 7 of the table went with its model.
    ranker.add_model(7)
    assert ranker.after_a_restart() == 2
    with pytest.raises(ServiceError, match="already has version 9"):
        ranker.add_table(7)


@pytest.mark.parametrize("table", ["rocksdb"], indirect=True)
def test_all_that_is_new_goes_live_in_one_swap(table, write_service, tmp_path, monkeypatch):
    from headrace.pipeline.versions.snapshot import Snapshot

    ranker, swaps, wait = Ranker(table, write_service, tmp_path), [], Snapshot.wait_until_unused
    ranker.add_model(1)
    ranker.add_table(1)
    with Pipeline.from_file(ranker.file, "main") as run:
        monkeypatch.setattr(
            Snapshot, "wait_until_unused", lambda old: swaps.append(run({"ids": [0]})["y"].item()) or wait(old)
        )
        ranker.add_model(2)
        ranker.add_table(2)
        assert ranker.served(run) == 2 and swaps == [0]


@pytest.mark.parametrize("table", ["rocksdb"], indirect=True)
def test_a_start_with_no_version_in_common_lists_what_there_is(table, write_service, tmp_path):
    ranker = Ranker(table, write_service, tmp_path, together=[["ranker", table.name]])
    ranker.add_model(1)
    ranker.add_table(3)
    with pytest.raises(ServiceError, match=f"share no version: ranker has 1; {table.name} has 3"):
        ranker.after_a_restart()
    with pytest.raises(ServiceError, match='no model or table "rankr"; did you mean "ranker"'):
        Ranker(table, write_service, tmp_path, together=[["rankr", table.name]]).after_a_restart()
