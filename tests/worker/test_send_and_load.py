import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from headrace.producers.files.input_files import read_entries
from headrace.producers.slices import merge
from headrace.schemas.codecs.native.results import Result
from headrace.schemas.errors import ServiceError, WrongVariant
from headrace.schemas.service.workflow_spec import InputSpec
from tests.support.processes import headrace
from tests.worker.test_variants import endpoint

SPECS = {"name": InputSpec(dtype="str"), "unit_price": InputSpec(dtype="float64"), "sold": InputSpec(dtype="bool")}
TEXT = {"text": InputSpec(dtype="str")}


def read(path, content, specs=SPECS):
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    entries = read_entries(path, None, specs)
    return [
        (place.rpartition(":")[2], str(one)) if isinstance(one, ValueError) else list(one.values())
        for place, one in entries
    ]


@pytest.mark.parametrize(
    "content",
    [
        'name,unit_price,sold\n"a, b",1.5,true\né,2,false',
        "\ufeffPrices, 2026\r\n\r\nSold;Unit Price; NAME ;notes\r\nYes;1,5;a, b;x\r\n;;;\r\n0; 2 ;é;\r\n",
        'sep=\t\rname\tunit-price\tsold\r"a, b"\t15e-1\tTRUE\ré\t2.0\tno\r',
    ],
)
def test_a_csv_as_people_save_it_reads_like_the_clean_one(tmp_path, content):
    assert read(tmp_path / "in.CSV", content) == [["a, b", 1.5, True], ["é", 2, False]]


def test_a_bad_csv_line_is_named_and_the_rest_go_on(tmp_path):
    lines = [
        b"name;unit_price;sold",
        b'"two\nlines";1;1',
        b"a;1.234;1",
        b"b;;1",
        b"c;1",
        b"\xe9;1;1",
        b"d;1;maybe",
        b"e;3;0",
    ]
    first, *bad, last = read(tmp_path / "in.csv", b"\n".join(lines))
    causes = ["is ambiguous", "expected a number", "expected 3 cells", "not UTF-8", "true or false"]
    assert [(line, cause in problem) for (line, problem), cause in zip(bad, causes, strict=True)] == [
        (str(n), True) for n in range(4, 9)
    ]
    assert (first, last) == (["two\nlines", 1, True], ["e", 3, False])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "a,b\n1,2", "no header .* a column for name, unit_price"),
        ("in.csv", "name,sold".encode("utf-16"), "not UTF-8"),
        ("in.txt", "hello", "feeds one str or bytes input"),
        ("in.json", '[\n{"name": "a"}\n]', "is a JSON array"),
        ("in.dat", "hello", "add --format"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_whole(tmp_path, name, content, message):
    with pytest.raises(ServiceError, match=message):
        read(tmp_path / name, content)


def test_a_quote_that_never_closes_fails_only_its_line(tmp_path):
    (line, _), *rest = read(tmp_path / "in.csv", 'id, text\n1, "open\n2, two\n3, three\n', TEXT)
    assert (line, rest) == ("2", [["two"], ["three"]])


def test_stray_quotes_empty_text_and_large_integers_are_not_misread(tmp_path):
    (line, _), *rest = read(tmp_path / "in.tsv", 'id\ttext\n1\t"open\n2\tmid\n3\tclose"\n', TEXT)
    assert (line, rest) == ("2", [["mid"], ['close"']])
    assert read(tmp_path / "in.csv", 'text\na\n""\n\nz', TEXT) == [["a"], [""], ["z"]]
    assert read(tmp_path / "in.csv", "n\n9007199254740993.0", {"n": InputSpec(dtype="int64")}) == [[2**53 + 1]]


def test_text_is_a_request_a_line_and_a_folder_one_a_file(tmp_path):
    assert read(tmp_path / "b.txt", "\ufeffone\r\n\r\n two \n", TEXT) == [["one"], [" two "]]
    (tmp_path / ".DS_Store").write_text("no")
    (tmp_path / "a.md").write_text("first\nfile")
    assert [one["text"] for _, one in read_entries(tmp_path, None, TEXT)] == ["first\nfile", "one\r\n\r\n two \n"]


def test_slices_of_differing_lengths_merge_into_ragged_rows_but_two_models_never_merge():
    first, second = (Result("x", "v", "b", {"m": "1"}, {"y": np.full((2, 3, size), size)}) for size in (1, 2))
    assert [row.shape for row in merge("x", [first, second]).outputs["y"]] == [(3, 1), (3, 1), (3, 2), (3, 2)]
    second.models = {"m": "2"}
    with pytest.raises(WrongVariant):
        merge("x", [first, second])


def test_send_prints_results_in_order_and_reports_bad_lines_by_number(deploy, tmp_path):
    service = deploy()
    service.start()
    (tmp_path / "in.jsonl").write_text(
        "\n".join([*(json.dumps({"x": x}) for x in range(1000)), "{oops", "", '{"x": -1}', '{"x": 5}'])
    )
    done = headrace("send", service.file, "main", tmp_path / "in.jsonl")
    *good, unread, rejected, last = map(json.loads, done.stdout.splitlines())
    assert [one["outputs"]["y"] for one in [*good, last]] == [
        {"dtype": "int64", "shape": [1], "data": [2 * x]} for x in [*range(1000), 5]
    ]
    assert (unread["error"]["code"], rejected["error"]["op"]) == ("bad_request", "doubled")
    assert "in.jsonl:1001: bad_request: JSON is malformed" in done.stderr and "in.jsonl:1003: " in done.stderr
    assert done.returncode == 1 and "2 of 1,003 requests failed" in done.stderr


def test_send_answers_each_line_of_a_pipe_as_it_comes(deploy):
    service = deploy()
    service.start()
    command = [sys.executable, "-m", "headrace", "send", service.file, "main", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for x in (1, 2):
            print(json.dumps({"x": x}), file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["outputs"]["y"]["data"] == [2 * x]
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130


def test_load_holds_its_rate_and_counts_the_wait_behind_a_slow_worker(deploy, tmp_path):
    service = deploy(endpoints=endpoint(stable={"partitions": "0-2"}, canary={"partitions": 3}))
    service.start(env={"SECONDS_A_ROW": 0.02})
    (tmp_path / "in.csv").write_text("x\n1\n2\n")

    def load(*options, status=0):
        done = headrace("load", service.file, "main", tmp_path / "in.csv", "--duration", 2, *options)
        assert done.returncode == status, done.stderr
        return {
            name: [float(one.replace(",", "")) for one in rest]
            for name, *rest in map(str.split, done.stdout.splitlines()[1:])
        }

    steady = load("--rate", 40)
    assert steady["stable"][0] + steady["canary"][0] == 80 and steady["stable"][2] >= 20
    # One at a time at 20 ms each, so requests due every 10 ms fall ever further behind.
    assert load("--rate", 100, "--in-flight", 1, status=1)["stable"][-1] > 1000
    assert load("--in-flight", 8, "--variant", "canary").keys() == {"canary"}
