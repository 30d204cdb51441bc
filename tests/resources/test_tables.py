"""The contract of both stores, through `headrace table` and `lookup`."""

import shutil
import tracemalloc

import numpy as np
import pytest
import redis
import rocksdict
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.pipeline import Pipeline, RequestError, RetryLater, ServiceError
from headrace.schemas.service.service_file import TableSpec
from tests.engines.services import floats

IDS = np.array([0, 1, -5, 2**63 - 1, -(2**63), *range(100, 400)])
VECTORS = floats(len(IDS), 4)
BY_ID = dict(zip(IDS.tolist(), VECTORS, strict=True))
RAGGED = {"dtype": "int64", "shape": [-1]}
on_redis = pytest.mark.parametrize("table", ["redis", "cluster"], indirect=True)
on_disk = pytest.mark.parametrize("table", ["rocksdb"], indirect=True)


@pytest.mark.parametrize("cache_bytes", [0, 1000, 1 << 20])
def test_lists_of_ids_agree_with_numpy_whatever_the_cache_holds(table, cache_bytes):
    table.load(IDS, VECTORS)
    each, total, mean = (table.open(RAGGED, pooling, cache_bytes=cache_bytes) for pooling in (None, "sum", "mean"))

    @settings(max_examples=25)
    @given(st.lists(st.lists(st.sampled_from([*BY_ID, 7, 8, 9]), max_size=30), min_size=1, max_size=6))
    def check(rows):
        expected = [np.array([BY_ID.get(one, np.zeros(4)) for one in row]).reshape(-1, 4) for row in rows]
        assert [row.tolist() for row in each({"ids": rows})["y"]] == [row.tolist() for row in expected]
        assert each.timings[0].counts.get("missing", 0) == sum(one not in BY_ID for row in rows for one in row)
        np.testing.assert_allclose(total({"ids": rows})["y"], [row.sum(axis=0) for row in expected], atol=1e-5)
        np.testing.assert_allclose(
            mean({"ids": rows})["y"], [row.sum(axis=0) / max(len(row), 1) for row in expected], atol=1e-5
        )

    check()


def test_text_ids_alone_and_in_lists(table):
    names = ["a", "", "東京", "x" * 500]
    table.load(np.array(names), VECTORS[:4])
    for _ in range(2):
        assert table.open("str")({"ids": [*names, "A"]})["y"].tolist() == [*VECTORS[:4].tolist(), [0] * 4]
    assert table.open({"dtype": "str", "shape": [2]})({"ids": [names[2:]]})["y"].tolist() == [VECTORS[2:4].tolist()]
    pooled = table.open({"dtype": "str", "shape": [-1]}, "sum")({"ids": [[], ["a", "a"]]})["y"]
    assert pooled.tolist() == [[0] * 4, (2 * VECTORS[0]).tolist()]
    with pytest.raises(ServiceError, match="must be one text id"):
        table.open("int64")


def test_a_missing_id_fails_its_row_where_the_table_says_so(table):
    table.load(IDS, VECTORS)
    run = table.open(RAGGED, "sum", missing="reject")
    for _ in ("fetched", "cached"):
        with pytest.raises(RequestError, match=r"bad_request.* at row 2: an id is not in table"):
            run({"ids": [[0], [], [1, 7]]})


@pytest.mark.parametrize(("dtype", "error"), [("float16", 2e-3), ("uint8", 0.012)])
def test_smaller_encodings_stay_close(table, dtype, error):
    vectors = np.concatenate([VECTORS[:-1], np.full((1, 4), 3)])
    printed = table.load(IDS, vectors, dtype)
    assert "version 1, format 1" in printed and f"305 integer ids, each with 4 values as {dtype}" in printed
    np.testing.assert_allclose(table.open()({"ids": IDS})["y"], vectors, atol=error)


def test_a_new_version_goes_live_whole_or_not_at_all(table, caplog):
    many = np.arange(60_000)
    table.load(many, np.full((len(many), 1), 1))
    run = table.open()

    def served():
        run.reload()
        (value,) = np.unique(run({"ids": many[::7]})["y"])
        return value, run.tables[table.name]

    assert served() == (1, "1")
    with pytest.raises(ServiceError, match="id 59999 is not finite as float16"):
        table.load(many, np.where(many == 59_999, 1e9, 2)[:, None], "float16")
    with pytest.raises(ServiceError, match="some id is repeated"):
        table.load(many % 55_000, np.full((len(many), 1), 2))
    assert served() == (1, "1")
    table.load(many[::7], np.full((len(many[::7]), 1), 3))
    assert served() == (3, "2")
    with pytest.raises(ServiceError, match="--reshape"):
        table.load([1], [[4, 4]])
    table.load([1], [[4, 4]], reshape=True)
    assert served() == served() == (3, "2") and len([one for one in caplog.records if one.levelname == "ERROR"]) == 1


@on_disk
def test_a_version_that_is_half_copied_is_left_out_and_removing_one_rolls_back(table, tmp_path):
    table.load([1], [[1]])
    table.load(np.arange(50_000), np.full((50_000, 1), 2))
    newest = tmp_path / "table/2"
    before = {file: file.stat().st_mtime_ns for file in newest.iterdir()}
    run = table.open()
    assert before == {file: file.stat().st_mtime_ns for file in newest.iterdir()}, "a volume may be read-only"
    for number, pattern in enumerate(("*.sst", "MANIFEST-*", "table.json"), 3):
        for file in shutil.copytree(newest, tmp_path / f"table/{number}").glob(pattern):
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    run.reload()
    assert run({"ids": [1]})["y"].tolist() == [[2]] and run.tables == {table.name: "2"}
    shutil.rmtree(newest)
    assert run({"ids": [40_000]})["y"].tolist() == [[2]]
    run.reload()
    assert run({"ids": [1]})["y"].tolist() == [[1]]
    table.load([1], [[6]])
    assert (tmp_path / "table/1").exists(), "the last good version stays"


@on_disk
def test_a_start_passes_over_a_version_that_does_not_fit_the_workflow(table):
    table.load([1], [[1]])
    table.load(["a"], [[2]], reshape=True)
    assert table.open()({"ids": [1]})["y"].tolist() == [[1]]


@on_disk
def test_long_rows_are_pooled_a_few_at_a_time(table):
    table.load([1, 2], np.repeat([[1], [2]], 1024, axis=1))
    run, rows = table.open(RAGGED, "sum"), [np.full(8000, 1 + at % 2) for at in range(24)]
    tracemalloc.start()
    sums, peak = run({"ids": rows})["y"], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sums[:, 0].tolist() == [8000, 16_000] * 12 and peak < 400e6


@pytest.mark.parametrize("password", ["hunter/2", "hunter#2", "12?hunter", "[hunter"])
def test_a_password_that_breaks_its_address_is_not_shown(password):
    with pytest.raises(ValueError, match="%2F") as refusal:
        TableSpec(source=f"redis://user:{password}@127.0.0.1:1")
    assert "hunter" not in refusal.value.errors()[0]["msg"]


@on_redis
def test_a_server_that_was_emptied_is_not_read_as_missing_ids(table, servers):
    table.load(IDS, VECTORS)
    run = table.open()
    last = next(group[-1] for group in servers.values() if group[0].url == table.source)
    last.client.flushall()
    with pytest.raises(RetryLater, match="no longer holds"):
        run({"ids": IDS})


@on_redis
def test_only_the_last_two_versions_take_room(table, servers):
    group = next(group for group in servers.values() if group[0].url == table.source)
    for _ in range(4):
        table.load(IDS, VECTORS)
    assert len({key.split(b":")[2] for one in group for key in one.client.keys(f"headrace:{table.name}:*:*")}) == 2


def test_an_op_reads_plain_keys_and_values(table, write_service, tmp_path, servers):
    if table.source == "table":
        with rocksdict.Rdict(str(tmp_path / "table"), rocksdict.Options(raw_mode=True)) as db:
            db[b"user:1"] = b"gold"
    else:
        (redis.RedisCluster if table.source == servers["cluster"][0].url else redis.Redis).from_url(table.source).set(
            "user:1", "gold"
        )
    ops = """
@register("tier")
class Tier(Op):
    def setup(self, resources):
        self.users = resources.table("users")
    def process(self, batch):
        return {"y": [value or b"none" for value in self.users.get(f"user:{one}" for one in batch["x"])]}
"""
    text = "workflows: {main: {inputs: {x: int64}, nodes: {a: {op: tier, reads: request}}, outputs: {y: a.y}}}"
    with Pipeline.from_file(
        write_service(text, ops, tables={"users": {"source": table.source, "plain": True}}), "main"
    ) as run:
        assert run({"x": [2, 1]})["y"] == [b"none", b"gold"]
