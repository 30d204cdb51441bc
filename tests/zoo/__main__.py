"""Serves trained models on Apache Kafka, and compares each answer with the model's own library on that row alone."""

import argparse
import sys
import traceback
from contextlib import closing

import msgpack
import transformers
import yaml

from tests.support.kafka import CACHE, apache_kafka
from tests.support.processes import Background, headrace
from tests.support.waiting import wait_until
from tests.support.wire import Wire, array_of
from tests.zoo.exporting import relative_error
from tests.zoo.trained import MODELS

ZOO = CACHE / "zoo"
LONE = 3
PATIENCE_S = 600
LINE = "{:13}{:18}{:>9}{:>15}{:>15}{:>8}{:>13}  {}"


def write_service(name, model):
    if not (folder := ZOO / name / "1").exists():
        print(f"Exporting {model.repository}.", file=sys.stderr)
        (partial := folder.with_name("partial")).mkdir(parents=True, exist_ok=True)
        model.save(partial)
        partial.rename(folder)
    (file := ZOO / f"{name}.yaml").write_text(yaml.dump(model.service(name), sort_keys=False))
    return file


def is_ready(worker):
    """`wait_for` reads the log as JSON, which the error of a refused start is not."""
    assert worker.process.poll() is None, worker.log
    return '"event": "ready"' in worker.log


def serve(wire, file, backlog, lone):
    """The results in the requests' order, and the batches' timings."""
    topic, env = f"{file.stem}.main", {"KAFKA_BROKERS": wire.address}
    values = [msgpack.packb({"id": str(at), "inputs": inputs}) for at, inputs in enumerate(backlog + lone)]

    def read(kind, count):
        return [msgpack.unpackb(one.value()) for one in wire.read(f"{topic}.{kind}", count, PATIENCE_S)]

    created = headrace("topics", file, "--create", env=env)
    assert created.returncode == 0, created.stderr
    wire.send(f"{topic}.requests", values[: len(backlog)])
    with Background("run", file, env=env) as worker:
        wait_until(lambda: is_ready(worker), "the worker to start", PATIENCE_S)
        for at in range(len(backlog), len(values)):
            read("results", at)
            wire.send(f"{topic}.requests", [values[at]])
        results = {one["id"]: one for one in read("results", len(values))}
        assert worker.stop() == 0, worker.log
    return [results[str(at)] for at in range(len(values))], read("timings", 1)


def check(wire, name, model):
    """Its figures for the table, and what is wrong."""
    file, requests = write_service(name, model), model.requests()
    results, batches = serve(wire, file, requests, requests[:LONE])
    expected = model.answers(requests)
    errors = [
        relative_error({output: array_of(tensor) for output, tensor in result["outputs"].items()}, own)
        for result, own in zip(results, expected + expected[:LONE], strict=True)
        if "outputs" in result
    ]
    refused = [result["error"]["message"] for result in results if "error" in result]
    wrong, largest = sum(error >= model.tolerance for error in errors), max(batch["rows"] for batch in batches)
    pieces = [op for batch in batches for op in batch["ops"] if op["name"] == "model"]
    padded = sum(op.get("padding", 0) for op in pieces) / max(sum(op["positions"] for op in pieces), 1)
    problems = [f"{wrong} wrong"] if wrong else []
    problems += [f"{len(refused)} refused: {refused[0]}"] if refused else []
    problems += ["no requests shared a batch"] if largest == 1 else []
    piece, worst = max((op["rows"] for op in pieces), default=0), max(errors, default=float("nan"))
    return [len(results), largest, piece, f"{padded:.1%}", f"{worst:.1e}"], problems


def main():
    parser = argparse.ArgumentParser("python -m tests.zoo", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(MODELS)}")
    names = dict.fromkeys(parser.parse_args().names or MODELS)
    if unknown := names.keys() - MODELS.keys():
        parser.error(f"no model {', '.join(sorted(unknown))}; choose from {', '.join(MODELS)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    lines, failed = [], False
    with apache_kafka(quick_start=True) as broker, closing(Wire(broker.address)) as wire:
        for name in names:
            try:
                figures, problems = check(wire, name, MODELS[name])
            except Exception as error:
                traceback.print_exc()
                figures, problems = ["-"] * 5, [(str(error).strip() or repr(error)).splitlines()[-1][:300]]
            failed |= bool(problems)
            verdict = f"FAIL: {'; '.join(problems)}" if problems else "pass"
            print(f"{name}: {verdict}", file=sys.stderr)
            lines.append(LINE.format(name, MODELS[name].family, *figures, verdict))
    print(
        LINE.format("model", "family", "requests", "largest batch", "largest piece", "padded", "worst error", "result")
    )
    print(*lines, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
