"""`headrace verify`"""

import logging
from dataclasses import replace
from pathlib import Path

from headrace.pipeline.engines.backends import Backends
from headrace.pipeline.engines.onnx_model import OnnxModel
from headrace.pipeline.engines.verify import Difference, compare, measure, tolerance_of
from headrace.pipeline.planning.plan import best_plans
from headrace.pipeline.running.executor import Executor
from headrace.pipeline.versions.loader import Loader
from headrace.producers.files.input_files import read_samples
from headrace.schemas.columns import Columns, concatenate
from headrace.schemas.errors import HeadraceError, RequestError
from headrace.schemas.inputs import read_inputs
from headrace.schemas.service.service import Service
from headrace.worker.monitoring.logs import configure_logs


def verify(file: Path, inputs: Path | None, only: str | None, tolerance: float | None, gpu: int | None) -> None:
    configure_logs(logging.WARNING)
    service = Service.from_file(file).with_worker(gpu=gpu)
    workflows = [only] if only else list(service.file.workflows)
    samples = {name: _read_samples(inputs, service, name) for name in workflows} if inputs else {}
    failed = 0

    def show(subject: str, differences: list[Difference]) -> int:
        differences = [one if tolerance is None else replace(one, tolerance=tolerance) for one in differences]
        for output in dict.fromkeys(one.output for one in differences):
            worst = max((one for one in differences if one.output == output), key=lambda one: one.error)
            where = f", worst at {worst.bucket}" if worst.bucket else ""
            verdict = "ok" if worst.passes else "FAILED"
            print(f"{verdict:6}  {output}: error {worst.error:.2g} (tolerance {worst.tolerance:g}) {subject}{where}")
        return len({one.output for one in differences if not one.passes})

    with Backends(service, "tensorrt") as backends, Loader(service, backends) as loader:
        for name, plan in best_plans(workflows, loader).items():
            chains = [chain for chain in plan.chains if chain.backend == "tensorrt"]
            print(f"workflow {name}" + ("" if chains else ": nothing runs on TensorRT"))
            for chain in chains:
                if not all(isinstance(call.model, OnnxModel) for call in chain.calls):
                    print("        a .plan has no ONNX to compare with, so its outputs need only be finite")
                program = backends.gpu.load(chain)
                failed += show(f"over {len(program.buckets)} buckets", compare(program, program.buckets))
    for name, (columns, rows) in samples.items() if not failed else ():
        failed += show(f"over {rows} samples of {name}", _compare_samples(service, name, columns, rows))
    if failed:
        raise HeadraceError(f"TensorRT and ONNX Runtime disagree on {failed} of the outputs")


def _read_samples(path: Path, service: Service, workflow: str) -> tuple[Columns, int]:
    specs = service.workflow(workflow).inputs
    rows = [read_inputs(one, specs, None) for one in read_samples(path, "jsonl", specs)]
    return {name: concatenate([row[name] for row in rows]) for name in specs}, len(rows)


def _compare_samples(service: Service, workflow: str, columns: Columns, rows: int) -> list[Difference]:
    outcomes = []
    for side, backend in ((service, "tensorrt"), (service.without_backends(), "onnxruntime")):
        with Executor.of_workflow(side, workflow, backend) as executor:  # type: ignore[arg-type]
            outcomes.append(executor.submit(workflow, columns, rows).result())
            chains = executor.plans[workflow].chains
        for row, failure in outcomes[-1].failures.items():
            raise HeadraceError(f"sample {row + 1} failed on {backend}: {RequestError(failure)}")
    got, want = (outcome.columns for outcome in outcomes)
    return [measure(name, got[name], want[name], tolerance_of(chains)) for name in want]
