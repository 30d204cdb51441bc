"""The simulation is worth something only if it fails on wrong code."""

import ast
import threading
from contextlib import suppress

import numpy as np
import pytest

from headrace.pipeline import Pipeline
from tests.engines import services
from tests.engines.services import floats
from tests.simulation import driver, simulated_gpu
from tests.simulation.machine import Violation
from tests.support import models
from tests.support.processes import ROOT

WAITS = [
    (path.name, node.lineno)
    for path in sorted((ROOT / "pipeline").rglob("*.py"))
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("synchronize", "wait_for_event")
]


def scenario(write_service, folder, **settings):
    """Two streams, several pieces in flight, and a piece that TensorRT refuses midway."""
    services.ensemble_models(folder)
    x, file = floats(50, 32), write_service(services.ENSEMBLE)
    for can_capture in (True, False):
        with simulated_gpu(can_capture=can_capture, **settings) as machine, Pipeline.from_file(file, "main") as run:
            machine.refused_run = machine.counts["execute"] + 10
            np.testing.assert_allclose(run({"x": x})["both"], services.ensemble_answers(x), atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_the_scenario_passes_with_every_wait_in_place(write_service, tmp_path, seed):
    assert len(WAITS) >= 7
    scenario(write_service, tmp_path, seed=seed)


@pytest.mark.parametrize("wait", WAITS, ids=lambda wait: f"{wait[0]}:{wait[1]}")
def test_removing_any_one_wait_fails(write_service, tmp_path, wait):
    with pytest.raises((Violation, AssertionError), match=r"race|before its copy|unfinished|queued|work on it"):
        scenario(write_service, tmp_path, skipped_wait=wait)


def use_after_free(stream, memory, host):
    memory.free()
    driver.memcpy_htod_async(int(memory), host, stream)


def early_reuse(stream, memory, host):
    driver.memcpy_htod_async(int(memory), host, stream)
    host[:] = 1
    stream.synchronize()


def pageable_copy(stream, memory, host):
    driver.memcpy_htod_async(int(memory), np.zeros(8, np.uint8), stream)


def overrun(stream, memory, host):
    driver.memcpy_htod_async(int(memory) + 1, host, stream)


def race(stream, memory, host):
    driver.memcpy_htod_async(int(memory), host, stream)
    driver.memcpy_dtoh_async(host, int(memory), driver.Stream(flags=1))


def wrong_thread(stream, memory, host):
    def wait():
        with suppress(Violation):
            stream.synchronize()

    thread = threading.Thread(target=wait)
    thread.start()
    thread.join()


def leak(stream, memory, host):
    pass


@pytest.mark.parametrize(
    ("mistake", "rule"),
    [
        (use_after_free, "are freed"),
        (early_reuse, "reused before its copy"),
        (pageable_copy, "pageable"),
        (overrun, "never allocated"),
        (race, "race"),
        (wrong_thread, "not current"),
        (leak, "leaked: {'device allocations': 1"),
    ],
)
def test_a_mistake_with_the_driver_is_caught(mistake, rule):
    with pytest.raises((Violation, AssertionError), match=rule), simulated_gpu():
        driver.Device(0).retain_primary_context().push()
        mistake(driver.Stream(flags=1), driver.mem_alloc(256), driver.pagelocked_empty(256, np.uint8))


def test_misalignment_is_caught(write_service, tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.engines.gpu.program._ALIGNMENT", 8)
    models.scorer(tmp_path / "scorer.onnx")
    with pytest.raises(Violation, match="misaligned"), simulated_gpu():
        Pipeline.from_file(write_service(services.SCORER), "main")


def test_nothing_runs_until_it_is_waited_for_and_fresh_memory_is_garbage():
    with simulated_gpu():
        driver.Device(0).retain_primary_context().push()
        stream, memory, host = driver.Stream(flags=1), driver.mem_alloc(8), driver.pagelocked_empty(8, np.uint8)
        driver.memset_d8_async(int(memory), 0, 4, stream)
        driver.memcpy_dtoh_async(host, int(memory), stream)
        assert host.all()
        stream.synchronize()
        assert not host[:4].any() and host[4:].all()
        memory.free()
        driver.Context.pop()
        del stream, host
