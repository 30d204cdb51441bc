"""The faults, and a run of them against a service of each delivery mode at once."""

import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

from confluent_kafka import KafkaException

from tests.chaos.checker import check
from tests.chaos.fleet import SESSION_S, Fleet
from tests.support.kafka import kafka_cluster
from tests.support.waiting import wait_until
from tests.support.wire import Wire

MODES = ("at_least_once", "exactly_once")
WEIGHTS = {"SIGKILL": 30, "SIGSTOP": 22, "SIGTERM": 18, "scaling": 18, "broker kill": 10, "outage": 2}
# A dead broker's partitions move in 4 s rather than 9.
_QUICK_FAILOVER = {"broker.session.timeout.ms": 4000, "broker.heartbeat.interval.ms": 500}
# At the other tests' 1000, Kafka 4.4.0 may restart with an expired transaction and never write its abort's markers.
_USUAL_CLEANUP = {"transaction.abort.timed.out.transaction.cleanup.interval.ms": 10_000}


def schedule(seed, count):
    """Every kind of fault at least once, each with a number that picks its victim."""
    dice = random.Random(seed)
    kinds = [*WEIGHTS, *dice.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count - len(WEIGHTS))]
    dice.shuffle(kinds)
    return [(kind, dice.randrange(60), dice.uniform(1, 4)) for kind in kinds]


def run(seed, faults, requests, rate, say=lambda _: None):
    """Returns the faults by kind, and for each mode its verdict and the logs of workers that exited unasked."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        brokers = stack.enter_context(kafka_cluster(3, _QUICK_FAILOVER | _USUAL_CLEANUP, quick_start=True))
        wire = stack.enter_context(closing(Wire(",".join(broker.address for broker in brokers))))
        wait_until(lambda: len(wire.admin.list_topics(timeout=10).brokers) == 3, "three brokers")
        fleets = {mode: Fleet(wire, folder, stack, mode, replicas=3) for mode in MODES}
        for step in (lambda one: one.scale(3), Fleet.wait_until_ready, lambda one: one.start_load(rate)):
            list(map(step, fleets.values()))

        def wait(condition, what):
            wait_until(lambda: [one.tend() for one in fleets.values()] and condition(), what, 1200, 0.1)

        def pass_time(seconds):
            end = time.monotonic() + seconds
            wait(lambda: time.monotonic() > end, "time to pass")

        def in_sync():
            try:
                topics = wire.admin.list_topics(timeout=2).topics.values()
            except KafkaException:
                return False
            return topics and all(len(one.isrs) == 3 for topic in topics for one in topic.partitions.values())

        plan = schedule(seed, faults)
        for number, (kind, pick, pause_s) in enumerate(plan, 1):
            say(f"{number:>3}  {kind}")
            if kind in ("broker kill", "outage"):
                wait(in_sync, "every replica to be in sync")
                victims = brokers if kind == "outage" else [brokers[pick % 3]]
                for broker in victims:
                    broker.kill()
                pass_time(SESSION_S + pause_s)
                for broker in victims:
                    broker.start()
                if kind == "outage":
                    wait(in_sync, "the cluster to come back")
            for fleet in fleets.values():
                if kind == "SIGSTOP":
                    fleet.freeze(pick, SESSION_S + pause_s)
                elif kind == "scaling":
                    fleet.scale(3 if len(fleet.workers) != 3 else (2, 4)[pick % 2])
                elif kind in ("SIGKILL", "SIGTERM"):
                    fleet.restart(pick, signal.Signals[kind])
            pass_time(pause_s)
        wait(lambda: in_sync() and all(one.sent >= requests for one in fleets.values()), "the load to reach its size")
        list(map(Fleet.finish, fleets.values()))
        verdicts = {mode: (check(wire, one.topics), one.crashes) for mode, one in fleets.items()}
    return Counter(kind for kind, *_ in plan), verdicts


def is_kept(mode, verdict, crashes):
    broken = verdict.lost or verdict.wrong or verdict.disordered or (mode == "exactly_once" and verdict.repeated)
    return not (broken or crashes)
