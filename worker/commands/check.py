"""`headrace check`"""

import logging
from collections.abc import Iterator
from pathlib import Path

from headrace.pipeline.engines.backends import Backends
from headrace.pipeline.engines.chain import Chain
from headrace.pipeline.engines.gpu.libraries import NoGpu
from headrace.pipeline.planning.dag import Dag
from headrace.pipeline.planning.drawing import DRAWINGS, Sketch
from headrace.pipeline.planning.plan import compile_plan
from headrace.pipeline.planning.plugins import load_ops
from headrace.pipeline.planning.wiring import FromFile
from headrace.pipeline.tables.store import StoreDown
from headrace.pipeline.versions.loader import Loader
from headrace.pipeline.versions.resources import Resources
from headrace.schemas.service.choice import Variant
from headrace.schemas.service.endpoints import spell_partitions
from headrace.schemas.service.service import Service
from headrace.worker.monitoring.logs import configure_logs


def check(file: Path, form: str) -> None:
    configure_logs(logging.WARNING)
    service, sketches = Service.from_file(file), list[Sketch]()

    def sketch_all() -> list[Chain]:
        sketches.clear()
        binder, chains = FromFile(load_ops(service), Resources(loader)), list[Chain]()
        for name, spec in service.file.workflows.items():
            sketch = Sketch(name, spec, Dag(spec, service.source, ("workflows", name)).stages)
            sketches.append(sketch)
            try:
                plan = compile_plan(name, binder)
            except NoGpu:
                sketch.unchecked = "it runs a .plan, which can't be read without a GPU"
            except StoreDown as error:
                sketch.unchecked = str(error)
            else:
                sketch.made = {node.name: node.outputs for node in plan.nodes}
                sketch.notes = [note for chain in plan.chains for note in _notes(chain)]
                chains += plan.chains
        return chains

    with Backends(service, "onnxruntime", judges_fp16=True) as backends, Loader(service, backends) as loader:
        loader.start(sketch_all)
    print(*DRAWINGS[form](sketches), sep="\n")
    if form == "text":
        for endpoint in service.endpoints.values():
            codec = "" if endpoint.codec == "native" else f", codec {endpoint.codec}"
            print(f"endpoint {endpoint.name}: {endpoint.topics.requests} -> {endpoint.topics.results}{codec}")
            for variant in (*endpoint.variants, *endpoint.shadows):
                print(f"  variant {variant.name}: workflow {variant.workflow} {_traffic(variant)}")
        print(f"{file} is valid")


def _notes(chain: Chain) -> Iterator[tuple[str, str]]:
    for call, way, because in chain.slower_ways():
        yield call.node, f"slower: it runs {way}, because {because}"
    for call, _, error in chain.half_errors():
        assert call.half
        limits = "".join(f'; "{name}" may reach {limit:.3g}' for name, limit in call.half.limits.items())
        facts = f"error {error:.2g} (tolerance {call.model.spec.tolerance:g}), largest value {call.half.peak:,.0f}"
        yield call.node, f"fp16 on TensorRT: {facts}{limits}"


def _traffic(variant: Variant) -> str:
    if variant.shadows:
        return f"as a shadow of {variant.shadows}"
    where = f"partitions {spell_partitions(variant.partitions)}" if variant.partitions else "the untagged partitions"
    match = "".join(f", where {tag} is {' or '.join(sorted(values))}" for tag, values in variant.match.items())
    return f"on {where}, weight {variant.weight:g}{match}"
