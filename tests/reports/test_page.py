"""The report, in Chromium."""

import json
import shutil

import msgpack
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.reports.records import START, op
from tests.support.processes import Background

OPS = """
from dataclasses import dataclass

@dataclass(frozen=True)
class Config:
    by: float = 1
    refuses: int = -1

@register("scale")
class Scale(Op[Config]):
    def process(self, batch):
        batch.reject(batch["x"] == self.config.refuses, "a secret reason")
        return {"y": batch["x"] * self.config.by}

@register("tell")
class Tell(Op):
    def process(self, batch):
        return {"y": list(batch["text"])}
"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        program = shutil.which("chromium")
        assert program, "these tests need chromium on PATH"
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Any error on the page, and any request but for the page itself, fails the test."""
    page, trouble, requests = browser.new_page(viewport={"width": 1280, "height": 900}), [], []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def visit(file):
        page.goto(file.as_uri())
        return page

    yield visit
    page.close()
    assert not trouble and all(url.endswith("/report.html") for url in requests)


def cells(page, card):
    return [row.split("\t") for row in page.locator(f"#{card} tbody tr").all_inner_texts()]


def test_a_real_workers_canary_and_shadow(written, write_service, wire, visit):
    def workflow(**config):
        nodes = {
            "scaled": {"op": "scale", "reads": {"x": "request.x"}, "config": config},
            "told": {"op": "tell", "reads": {"text": "request.text"}},
        }
        return {"inputs": {"x": "float64", "text": "str"}, "nodes": nodes, "outputs": {"y": "scaled.y", "t": "told.y"}}

    service = written()
    workflows = {"old": workflow(by=4), "new": workflow(refuses=7), "near": workflow(by=5, refuses=2)}
    variants = {
        "stable": {"workflow": "old", "partitions": [0]},
        "canary": {"workflow": "new", "partitions": [1]},
        "trial": {"workflow": "near", "shadows": "stable"},
    }
    sections = {"workflows": workflows, "endpoints": {"main": {"variants": variants, "batch": {"max_rows": 8}}}}
    write_service("{}", OPS, name=service.name, kafka={"brokers": wire.address}, **sections)
    requests = [{"id": f"r{x}", "inputs": {"x": x, "text": "a secret text"}} for x in range(2, 42)]
    requests.append({"id": "cut", "rows": 20, "inputs": {"x": [1] * 20, "text": ["a secret text"] * 20}})
    with Background("run", service.file) as worker:
        worker.wait_for("assigned", count=2)
        service.send("requests", list(map(msgpack.packb, requests)))
        results = [msgpack.unpackb(one.value()) for one in wire.read(service.topic("results"), 41)]
        wire.read(service.topic("results.trial"), 21)
        assert worker.stop() == 0
    service.report()
    assert "secret" not in service.page.read_text()

    page = visit(service.page)
    assert [(row[0], row[1], row[3], row[4]) for row in cells(page, "variants")] == [
        ("stable", "21", "0", "0"),
        ("canary", "20", "1", "0"),
        ("trial shadows stable", "21", "1 of 21", "0"),
    ]
    expect(page.locator("#comparisons")).to_contain_text("5.0% of requests failed, against 0%")
    expect(page.locator("#comparisons")).to_contain_text("It alone failed 1 of 21")
    # The shadow gives 5x where its primary gives 4x, and x goes up to 40.
    assert [row[:6] for row in cells(page, "shadow-trial")] == [
        ["t", "20 of 20", "–", "–", "–", "–"],
        ["y", "0 of 20", "0.2", "0.2", "0.2", "40"],
    ]
    for result in (one for one in results if one["id"] in ("r12", "cut")):
        page.get_by_label("Request or batch id").fill(result["id"])
        expect(page.locator("#matches")).to_contain_text("Found in 2 batches")
        assert f"stable{result['batch']}" in [row[0] for row in cells(page, "search")]
    page.get_by_label("Request or batch id").fill("r")
    expect(page.locator("#matches")).to_have_text("Not in this page.")


def test_the_dag_and_timeline_show_where_and_when(written, visit):
    service = written()
    ops = [op("scaled", START, START + 90), op("unused", START + 90, START + 100, 1, marks={"half": 0})]
    overlapping = [op("scaled", START + 50, START + 140), op("unused", START + 140, START + 150, 1)]
    service.send("timings", [service.batch("b1", ["a"], ops=ops), service.batch("b2", ["b"], ops=overlapping)])
    service.report("--trace", trace := service.file.with_name("trace.json"))
    page = visit(service.page)

    def blue_in(node):
        """The hotter the node, the less."""
        return page.locator(f"[data-node={node}] rect").evaluate("""(box) => {
            const pen = new OffscreenCanvas(1, 1).getContext("2d");
            Object.assign(pen, {fillStyle: getComputedStyle(box).fill}).fillRect(0, 0, 1, 1);
            return pen.getImageData(0, 0, 1, 1).data[2]}""")

    assert blue_in("scaled") < blue_in("unused") - 80
    expect(page.locator("[data-node=scaled]")).to_contain_text("90%")

    canvas = page.locator("canvas")
    width = canvas.bounding_box()["width"]

    def at(share, track):
        return {"x": 170 + share * (width - 170), "y": 26 + 13 * track}

    # Halfway through, both batches are in `scaled`, each on a track of its own below the queue's.
    for track, batch in ((1, "b1"), (2, "b2")):
        canvas.click(position=at(0.5, track))
        expect(page.locator("#chosen")).to_contain_text(f"Batch {batch} waited 1 ms and ran for 100 ms")
    canvas.hover(position=at(0.05, 2))
    expect(page.locator(".tip")).to_be_hidden()
    for _ in range(3):
        page.get_by_label("Zoom in").click()
    canvas.hover(position=at(0.05, 2))
    expect(page.locator(".tip")).to_contain_text("scaled: 90 ms")

    with page.expect_download() as download:
        page.get_by_text("Export for Perfetto").click()
    exported = json.loads(download.value.path().read_text())
    assert exported == json.loads(trace.read_text())
    assert [one["dur"] for one in exported["traceEvents"] if one["name"] == "scaled"] == [90_000, 90_000]


def test_an_empty_topic_is_said_to_be_and_users_text_stays_text(written, visit):
    service = written()
    service.report()
    expect(visit(service.page).locator("#coverage")).to_have_text(f"No timings in {service.topic('timings')}.")

    text = '</script><!--<img src=x onerror="alert(1)">{{script}}\u2028\x1b[2J'
    names = {"worker": text, "variant": text, "workflow": "__proto__", "ops": [op(text, START - 5, START)]}
    service.send("timings", [service.batch(text, [text], **names), service.batch("b", ["a"], variant="__proto__")])
    service.report()
    page = visit(service.page)
    page.get_by_label("Request or batch id").fill(text)
    expect(page.locator("#matches")).to_contain_text("Found in 1 batch")
    for card in ("causes", "variants", "dag", "timeline", "search", "nodes", "workers"):
        assert text in page.locator(f"#{card}").text_content()
    expect(page.locator("#dag")).to_contain_text("its edges are unknown")
    expect(page.locator("#shadow-trial")).to_contain_text("It has no results in this window")
    assert page.locator("img").count() == 0 and "\x1b" not in service.printed
