"""/healthz and /readyz."""

import json

import msgpack

from tests.engines import services
from tests.monitoring.conftest import HTTP, Scrape, publish_scorer
from tests.support.waiting import wait_until
from tests.worker.conftest import DOUBLER, OPS

SERVING = (200, "serving")
# Each of these waits while a file of its name exists, and says so in it.
WAITS = """
import gc
import uvloop
from pathlib import Path
from headrace.worker.monitoring import watchdog

watchdog.STUCK_S = int(os.environ["STUCK_S"])

def wait(name):
    if (gate := Path(__file__).with_name(name)).exists():
        gate.write_text("waiting")
        while gate.exists():
            time.sleep(0.01)

@register("waits")
class Waits(Op):
    def process(self, batch):
        if Path(__file__).with_name("loop").exists():
            (loop,) = [one for one in gc.get_objects() if type(one) is uvloop.Loop and one.is_running()]
            loop.call_soon_threadsafe(wait, "loop")
        wait("process")
        return {"y": batch["x"]}

    def summarize(self, outputs):
        wait("summarize")

    def teardown(self):
        wait("teardown")
"""
WAITING_SCORER = services.SCORER.replace("scorer.onnx", "scorer").replace(
    "{scorer: {op: infer, reads: request,",
    "{first: {op: waits, reads: request}, scorer: {op: infer, reads: {x: first.y},",
)
SETTINGS = {"endpoints": {"main": {"workflow": "main"}}, "worker": {"threads": 2}, "reload_interval_s": 0.1}
REQUEST = msgpack.packb({"inputs": {"x": bytes(128)}, "trace": True})


def wait_for_status(worker, path, status):
    wait_until(lambda: worker.status(path) == status, f"{path} to answer {status}")


def test_a_spare_replica_is_ready_and_a_draining_one_is_not(deploy, tmp_path):
    service = deploy(DOUBLER, OPS)
    workers = [service.launch(*HTTP), service.launch(*HTTP)]
    for worker in workers:
        worker.wait_for("ready")

    def holds(worker):
        return len(worker.events("assigned")[-1]["partitions"])

    wait_until(lambda: sorted(map(holds, workers)) == [0, 1], "one worker to have the only partition")
    spare, owner = sorted(workers, key=holds)
    assert spare.status("/readyz") == spare.status("/healthz") == SERVING

    service.send([-3])
    wait_until((tmp_path / "waiting").exists, "the op to wait")
    owner.process.terminate()
    owner.wait_for("draining")
    assert (owner.status("/readyz"), owner.status("/healthz")) == ((503, "draining"), (200, "draining"))
    assert (Scrape(owner).total("headrace_ready"), Scrape(spare).total("headrace_ready")) == (0, 1)
    (tmp_path / "gate").touch()
    assert owner.process.wait(60) == 0


def test_health_fails_while_the_loop_or_an_executor_thread_is_stuck(deploy, tmp_path):
    publish_scorer(tmp_path / "scorer", 1)
    service = deploy(WAITING_SCORER, WAITS, **SETTINGS)
    worker = service.start(*HTTP, env={"STUCK_S": 1})
    for gate, what in (("loop", "the event loop"), ("summarize", "a thread of main.default")):
        (tmp_path / gate).touch()
        service.wire.send(service.requests, [REQUEST])
        wait_for_status(worker, "/healthz", (503, f"stuck: {what}"))
        assert worker.status("/readyz")[0] == 503
        (tmp_path / gate).unlink()
        wait_for_status(worker, "/healthz", SERVING)
        service.wait_until_done()


def test_health_outlasts_builds_a_slow_op_and_an_outage_but_not_a_gpu_lost_while_idle(deploy, kafka, tmp_path):
    build, process, lost, teardown = (tmp_path / name for name in ("build", "process", "lost", "teardown"))
    publish_scorer(tmp_path / "scorer", 1)
    service = deploy(WAITING_SCORER, WAITS, **SETTINGS)
    build.touch()
    simulation = json.dumps({"build_gate": str(build), "lost_file": str(lost)})
    worker = service.launch(*HTTP, module="tests.simulation", env={"SIMULATION": simulation, "STUCK_S": 3})
    wait_until(build.read_text, "the first build")
    assert (worker.status("/healthz"), worker.status("/readyz")) == ((200, "starting"), (503, "starting"))
    assert Scrape(worker).find("headrace_ready")[0].value == 0
    build.unlink()
    worker.wait_for("ready")

    build.touch()
    process.touch()
    publish_scorer(tmp_path / "scorer", 2)
    service.wire.send(service.requests, [REQUEST])
    wait_until(lambda: build.read_text() and process.read_text(), "a reload's build and the op to wait")
    wait_until(lambda: Scrape(worker).total("headrace_partition_lag") == 1, "the request to show as lag")
    assert worker.status("/readyz") == SERVING
    assert Scrape(worker).by("version", "headrace_model_info", model="scorer") == {"1": 1}
    with kafka.frozen():
        # That takes longer than STUCK_S.
        wait_until(lambda: not Scrape(worker).find("headrace_partition_lag"), "the old lag to be withdrawn")
        assert worker.status("/healthz")[0] == 200
    build.unlink()
    process.unlink()
    worker.wait_for("serving a new version")
    assert Scrape(worker).by("version", "headrace_model_info", model="scorer") == {"2": 1}
    wait_until(lambda: [one.value for one in Scrape(worker).find("headrace_partition_lag")] == [0], "the lag to return")
    wait_for_status(worker, "/readyz", SERVING)
    assert not worker.events("stuck")

    teardown.touch()
    lost.touch()
    assert "GPU 0 failed" in worker.wait_for("failed")["error"]
    assert worker.status("/healthz")[0] == worker.status("/readyz")[0] == 503
    teardown.unlink()
    assert worker.process.wait(60) == 1
