"""`headrace check`"""

import logging
from pathlib import Path

from headrace.pipeline.dag import sort_stages
from headrace.pipeline.engines.backends import Backends
from headrace.pipeline.engines.gpu.libraries import NoGpu
from headrace.pipeline.nodes import bind_nodes
from headrace.pipeline.plugins import load_ops
from headrace.pipeline.resources import Resources
from headrace.schemas.choice import Variant
from headrace.schemas.endpoints import spell_partitions
from headrace.schemas.service import Service
from headrace.worker.logs import configure_logs


def check(file: Path) -> None:
    configure_logs(logging.WARNING)
    service = Service.from_file(file)
    ops = load_ops(service)
    lines = []
    with Backends(service, "onnxruntime") as backends:
        resources = Resources(service, backends)
        for name, workflow in service.file.workflows.items():
            inputs = ", ".join(f"{key}: {spec.type}" for key, spec in workflow.inputs.items())
            lines.append(f"workflow {name} ({inputs})")
            try:
                made = {node.name: node.outputs for node in bind_nodes(name, ops, resources)}
            except NoGpu:
                made = {}
                lines.append("  only its stages are checked: it runs a .plan, which can't be read without a GPU")
            for stage, nodes in enumerate(sort_stages(service, name)):
                for node in nodes:
                    outputs = [f"{key}: {kind}" if kind else key for key, kind in made.get(node, {}).items()]
                    arrow = f" -> {', '.join(outputs)}" if outputs else ""
                    lines.append(f"  stage {stage}  {node} ({workflow.nodes[node].op}){arrow}")
            lines.append(f"  outputs  {', '.join(f'{key} = {ref}' for key, ref in workflow.outputs.items())}")
    for endpoint in service.endpoints.values():
        lines.append(f"endpoint {endpoint.name}: {endpoint.topics.requests} -> {endpoint.topics.results}")
        for variant in (*endpoint.variants, *endpoint.shadows):
            lines.append(f"  variant {variant.name}: workflow {variant.workflow} {_traffic(variant)}")
    print(*lines, f"{file} is valid", sep="\n")


def _traffic(variant: Variant) -> str:
    if variant.shadows:
        return f"as a shadow of {variant.shadows}"
    where = f"partitions {spell_partitions(variant.partitions)}" if variant.partitions else "the untagged partitions"
    match = "".join(f", where {tag} is {' or '.join(sorted(values))}" for tag, values in variant.match.items())
    return f"on {where}, weight {variant.weight:g}{match}"
