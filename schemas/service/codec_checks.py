"""Whether an endpoint's keys suit its codec and its workflows."""

from collections.abc import Mapping, Sequence

from headrace.schemas.codecs.record.feeds import feeds_of
from headrace.schemas.errors import suggest
from headrace.schemas.service.choice import Variant
from headrace.schemas.service.event_spec import path_of
from headrace.schemas.service.service_file import EndpointSpec
from headrace.schemas.service.source import Source, Where
from headrace.schemas.service.workflow_spec import WorkflowSpec

_CODEC_OF = dict.fromkeys(("fields", "keep", "filter", "inference_field"), "record")
_CODEC_OF |= {"model_names": "oip", "reply_topics": "native"}


def check_codec(
    spec: EndpointSpec, variants: Sequence[Variant], workflows: Mapping[str, WorkflowSpec], source: Source, where: Where
) -> None:
    for key, codec in _CODEC_OF.items():
        if key in spec.model_fields_set and codec != spec.codec:
            raise source.error((*where, key), f"{key} goes with codec: {codec}, and this endpoint's is {spec.codec}")
    if spec.codec != "native" and any(variant.nodes for variant in variants):
        raise source.error((*where, "allow"), f"with codec: {spec.codec} a request can't carry a DAG; drop allow.nodes")
    served = {name: workflows[name] for variant in variants for name in variant.workflows}
    for alias, name in spec.model_names.items():
        if name not in served:
            message = f'the endpoint serves no workflow "{name}"; {suggest(name, served)}'
            raise source.error((*where, "model_names", alias), message)
    if spec.codec == "record":
        if any(variant.takes_workflows for variant in variants):
            raise source.error((*where, "allow"), "an event can't choose its workflow, so codec: record takes no allow")
        _check_fields(spec, served, source, where)


def _check_fields(spec: EndpointSpec, workflows: Mapping[str, WorkflowSpec], source: Source, where: Where) -> None:
    if spec.keep is None:
        raise source.error(where, 'codec: record needs "keep": the fields that a result repeats, or all')
    if spec.keep != "all" and any(path_of(field)[0] == spec.inference_field for field in spec.keep):
        message = f'the result adds "{spec.inference_field}", so to keep the event\'s own, set inference_field'
        raise source.error((*where, "keep"), message)
    inputs = [pair for workflow in workflows.values() for pair in workflow.inputs.items()]
    for name in spec.fields.keys() - dict(inputs).keys():
        raise source.error((*where, "fields", name), f'fields: no input "{name}"; {suggest(name, dict(inputs))}')
    for name, kind in inputs:
        with source.blame((*where, "fields", name), f"fields.{name}"):
            feeds_of(name, kind, spec.fields)
