"""Both commands, on Apache Kafka topics whose records are known."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import closing

import msgpack
from confluent_kafka import Consumer, TopicPartition

from tests.reports.records import START
from tests.support.processes import ROOT
from tests.support.waiting import wait_until


def commit(service, group, offset):
    with closing(Consumer({"bootstrap.servers": service.wire.address, "group.id": group, "log_level": 0})) as consumer:
        place = TopicPartition(service.topic("requests"), 0, offset)
        # This waits for the group's coordinator, which a commit would not.
        consumer.committed([place], timeout=60)
        consumer.commit(offsets=[place], asynchronous=False)


def now():
    return time.time_ns() // 1_000_000


def traffic(page, name="stable"):
    return next(one["traffic"] for one in page["variants"] if one["name"] == name)


def test_the_window_ends_at_the_newest_batch_or_where_asked(written):
    service = written()
    service.send("timings", [service.batch(f"b{n}", [f"r{n}"], START + 1000 * n + 500) for n in range(1000)])
    service.send("timings", [{"value": b"stray", "timestamp": 1}, {"value": b"stray", "timestamp": now()}])
    page = service.report("--trace", trace := service.file.with_name("trace.json"))
    assert [one["ids"] for one in page["batches"]] == [[f"r{n}"] for n in range(699, 1000)]
    assert "301 requests in 301 batches from 1 worker, in the 300 s to 2024-01-01 00:16:39 UTC" in service.printed
    assert sum(one["name"] == "scaled" for one in json.loads(trace.read_text())["traceEvents"]) == 301

    page = service.report("--until", "2024-01-01T01:01+01:00", "--last", 9)
    assert [one["name"] for one in page["batches"]] == [f"b{n}" for n in range(50, 60)]


def test_a_busy_window_is_cut_to_the_budget_and_says_so(written):
    """The newest records are small, so a reader that trusted their size would take in all the rest at once."""
    service, sizes = written(), [2000] * 160 + [1] * 200
    ids = [[f"{n}-{at}".ljust(60, ".") for at in range(size)] for n, size in enumerate(sizes)]
    service.send("timings", [service.batch(f"b{n}", own, START + n) for n, own in enumerate(ids)])
    page = service.report("--max-mb", 3)
    oldest = page["window"]["start_ms"] - START
    assert 160 - 50 < oldest < 160 and "less time than was asked for" in service.printed
    assert traffic(page)["requests"] == sum(sizes[oldest:])

    page = service.report("--id", ids[0][7], "--id", "0-7")
    assert traffic(page)["requests"] == sum(sizes) and not page["caveats"]
    assert page["batches"][0]["ids"] == [ids[0][7]] and page["batches"][-1]["ids"] == ids[-1]
    assert service.page.stat().st_size < 6 << 20
    assert re.findall(r'lists the request "(.*)"', service.printed) == ["0-7"]


def test_a_shadow_far_behind_is_still_paired_with_its_primary(written, monkeypatch):
    monkeypatch.setattr("headrace.worker.reports.shadows._MARGIN", 10)
    monkeypatch.setattr("headrace.worker.reports.shadows._SEARCH_BYTES", 100_000)
    service = written()

    def results(names, label):
        return [msgpack.packb({"id": str(name), "variant": "v", "outputs": {"y": label(name)}}) for name in names]

    service.send("timings", [service.batch("b", ["0"], now())])
    service.send("requests", [b"x"] * 3000, partition=0)
    service.send("results", results([*range(99), 5, *range(100, 3000)], lambda _: "cat"), partition=0)
    service.send("results.trial", results([*range(99), 5], lambda n: "cat" if n % 10 else "dog"), partition=0)
    commit(service, service.name, 3000)
    assert "None of its 99 newest results" in service.report()["shadows"][0]["obstacle"]
    commit(service, f"{service.name}.main.trial", 100)
    (found,) = service.report()["shadows"]
    assert (found["paired"], found["ambiguous"], found["outputs"][0]["identical"]) == (98, 1, 88)


def test_top_prints_once_into_a_pipe_with_lag_and_harmless_text(written):
    service, at = written(), now()
    service.send("requests", [b"x"] * 50)
    commit(service, service.name, 5)
    worker = "[red]\x1b[2J:smile:"
    records = [
        service.batch("old", ["a"] * 999, at - 2_000_000),
        service.batch("b1", ["a"] * 1500, at, queue_ms=5, run_ms=20),
        service.batch("b2", ["a"] * 500, at, queue_ms=7, run_ms=80, worker=worker),
    ]
    service.send("timings", records)
    printed = service.run("top", "--last", 1000).stdout
    rows = [" ".join(line.split()) for line in printed.splitlines()]
    assert "endpoint main lag 45" in rows and "stable 2 20 0% 1,000 25 ms 87 ms 87 ms" in rows
    assert "canary - 25 - - - - -" in rows and "trial (shadow) - - - - - - -" in rows
    assert "stable (queue) 5 ms 7 ms 7 ms" in rows and "scaled 20 ms 80 ms 80 ms 50 µs ██████████ 100%" in rows
    assert r"stable [red]\x1b[2J:smile: 0.5 87 ms 87 ms 87 ms 160 µs" in rows and "\x1b" not in printed


def test_top_follows_the_topic_on_a_terminal_until_ctrl_c(written):
    service, (screen, terminal), shown = written(), pty.openpty(), bytearray()

    def shows(text):
        while select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 1 << 16))
        return text in shown

    command = [sys.executable, "-m", "headrace", "top", service.file, "--last", "1000", "--interval", "0.1"]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as top:
        try:
            wait_until(lambda: shows(b"No timings from the last 1,000 s"), "the first view")
            for number, total in enumerate((b"3 requests in 1 batch ", b"6 requests in 2 batches")):
                service.send("timings", [service.batch(f"b{number}", list("abc"), now())], partition=0)
                wait_until(lambda total=total: shows(total), total)
            top.send_signal(signal.SIGINT)
            wait_until(lambda: shows(b"\x1b[?1049l") and top.poll() is not None, "the screen to be given back")
            assert top.returncode == 0 and not shows(b"Traceback") and not shows(b"repeated")
        finally:
            top.kill()
            os.close(screen)
            os.close(terminal)


def test_events_are_paired_by_their_kept_fields_which_stay_out_of_the_page(written):
    service = written(codec="record", keep=["card"])

    def results(cards, y):
        return [json.dumps({"card": card, "inference": {"outputs": {"y": y}}}).encode() for card in cards]

    service.send("timings", [service.batch("b", ["t:0:0"], now())])
    service.send("results.trial", results(["secret-1"] * 2, 0.5), partition=0)
    assert "several share their kept fields" in service.report()["shadows"][0]["obstacle"]
    service.send("results.trial", [*results(["secret-2"], 0.5), {"value": None, "key": b"k"}], partition=0)
    service.send("results", results(["secret-1", "secret-1", "secret-2"], 2.0), partition=0)
    (found,) = service.report()["shadows"]
    assert (found["paired"], found["outputs"][0]["largest_gap"]) == (1, 1.5)
    assert found["outputs"][0]["furthest_ids"] == [f"{service.topic('results')}:0:2"]
    assert "secret" not in service.page.read_text()


def test_without_timings_both_say_so_and_lag_counts_from_the_endpoints_start(written):
    service = written(topics={"timings": False}, start="2024-01-01T00:00:01")
    service.send("requests", [{"value": b"x", "timestamp": START + 100 * n} for n in range(30)])
    printed = service.run("top").stdout
    assert "Timings are switched off" in printed and "endpoint main  lag 20" in printed
    assert re.findall(r"(\d+) +(stable|canary)", service.run("topics").stdout) == [("10", "stable"), ("10", "canary")]
    assert "timings are switched off" in str(service.run("report").exception)


def test_mistakes_are_named(written):
    service = written()
    assert 'did you mean "main"' in str(service.run("top", "mian").exception)
    assert "--until: expected a time" in str(service.run("report", "--until", "noon").exception)
    assert "No timings up to 2020-01-01 00:00:00 UTC" in service.report("--until", "2020-01-01")["coverage"]
    assert "expected whole seconds" in service.run("top", "--last", "5m").stderr
    for option in ("--out", "--trace"):
        assert "would overwrite the service file" in str(service.run("report", option, service.file).exception)
    assert "can't write" in str(service.run("report", "--out", service.file / "page.html").exception)
    service.file.write_text(service.file.read_text().replace(service.name, "elsewhere"))
    assert "Kafka has no topic elsewhere.main.requests" in str(service.run("report").exception)


def test_an_offset_past_the_end_hides_no_other_partitions_lag(written):
    service = written(topics={"timings": False})
    service.send("requests", [b"x"] * 50)
    commit(service, service.name, 1000)
    assert "endpoint main  lag 25" in service.run("top").stdout
