"""An endpoint's topics and variants, worked out from its part of the service file."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, groupby, pairwise
from typing import Any, NamedTuple

from headrace.schemas.errors import ServiceError, suggest
from headrace.schemas.service.choice import Variant
from headrace.schemas.service.codec_checks import check_codec
from headrace.schemas.service.service_file import (
    AllowSpec,
    EndpointSpec,
    ServiceFile,
    Start,
    VariantSettings,
    VariantSpec,
)
from headrace.schemas.service.source import Source, Where
from headrace.schemas.service.workflow_spec import WorkflowSpec

_DEFAULT_PARTITIONS = 6


class Topics(NamedTuple):
    requests: str
    results: str
    timings: str | None
    dead_letters: str


@dataclass(frozen=True, eq=False)
class Endpoint:
    name: str
    topics: Topics
    #: Those that answer. The shadows are apart.
    variants: tuple[Variant, ...]
    shadows: tuple[Variant, ...]
    #: As the file gives it.
    spec: EndpointSpec

    @property
    def codec(self) -> str:
        return self.spec.codec

    @property
    def start(self) -> Start:
        return self.spec.start

    @property
    def reply_topics(self) -> tuple[str, ...]:
        return self.spec.reply_topics

    @cached_property
    def untagged(self) -> tuple[Variant, ...]:
        """The variants that share the partitions with no tag."""
        return tuple(variant for variant in self.variants if not variant.partitions)

    @cached_property
    def tagged_partitions(self) -> frozenset[int]:
        return frozenset().union(*(variant.partitions for variant in self.variants))

    def variant(self, name: str) -> Variant:
        for variant in self.variants:
            if variant.name == name:
                return variant
        names = [variant.name for variant in self.variants]
        raise ServiceError(f'no variant "{name}" answers requests; {suggest(name, names)}')

    def require_native(self) -> None:
        if self.codec != "native":
            raise ServiceError(
                f'endpoint "{self.name}" has codec: {self.codec}, and Headrace\'s client speaks only native; '
                f"write to {self.topics.requests} with a Kafka client"
            )

    def variants_on(self, partition: int) -> tuple[Variant, ...]:
        return tuple(variant for variant in self.variants if partition in variant.partitions) or self.untagged

    def partitions_of(self, variant: Variant, count: int) -> list[int]:
        return sorted(variant.partitions or set(range(count)) - self.tagged_partitions)

    def partition_count(self, asked: int | None) -> int:
        """For a new requests topic."""
        needed = 1 + max(self.tagged_partitions, default=0)
        if asked and asked < needed:
            raise ServiceError(f'the tags of endpoint "{self.name}" need {needed} partitions, not {asked}')
        return asked or (max(_DEFAULT_PARTITIONS, needed + 2) if self.untagged else needed)

    def results_of(self, shadow: Variant) -> str:
        return f"{self.topics.results}.{shadow.name}"

    @property
    def all_topics(self) -> list[str]:
        return [*filter(None, self.topics), *self.reply_topics, *map(self.results_of, self.shadows)]


def read_endpoint(name: str, file: ServiceFile, source: Source) -> Endpoint:
    spec, where = file.endpoints[name], ("endpoints", name)
    specs = spec.variants or {"default": VariantSpec()}
    variants = [
        _variant(
            tag,
            own,
            {where: spec, (*where, "defaults"): spec.defaults, (*where, "variants", tag): own},
            file.workflows,
            source,
        )
        for tag, own in specs.items()
    ]
    primaries = [variant for variant in variants if not variant.shadows]

    def refuse(variant: Variant, key: str, message: str) -> ServiceError:
        return source.error((*where, "variants", variant.name, key), message)

    for variant in variants:
        own, names = specs[variant.name], [one.name for one in primaries]
        if variant.shadows and variant.shadows not in names:
            raise refuse(
                variant, "shadows", f'no variant "{variant.shadows}" to shadow; {suggest(variant.shadows, names)}'
            )
        if variant.shadows and (key := min(own.model_fields_set & {"partitions", "weight", "match"}, default="")):
            raise refuse(variant, key, f'the shadow "{variant.name}" follows its primary, so it takes no {key}')
        if variant.client.hedge_ms and len(variant.partitions) == 1:
            raise refuse(variant, "partitions", f'variant "{variant.name}" hedges, which needs two partitions')
    for first, second in combinations(primaries, 2):
        pair, weights = (
            f'variants "{first.name}" and "{second.name}"',
            [specs[one.name].weight for one in (first, second)],
        )
        if both := first.partitions & second.partitions:
            raise refuse(second, "partitions", f"{pair} both tag partition {min(both)}")
        if first.match == second.match and weights.count(None) == 1:
            raise refuse(second, "weight", f"{pair} compete for requests, so give both a weight or neither")
        if first.match == second.match and None in weights and not (first.partitions or second.partitions):
            raise refuse(second, "", f"{pair} have nothing to choose by; give them partitions, weights or a match")
    # Raw bytes that were meant for one variant's inputs would be misread, not refused, as another's.
    untagged = [variant for variant in primaries if not variant.partitions]
    shadowed = [(first, second) for first in primaries for second in variants if second.shadows == first.name]
    for first, second in (*pairwise(untagged), *shadowed):
        if file.workflows[first.workflow].inputs != file.workflows[second.workflow].inputs:
            pair = f'variants "{first.name}" and "{second.name}"'
            raise refuse(second, "workflow", f"{pair} read the same requests, so their workflows need the same inputs")
    _check_weights(primaries, (*where, "variants"), source)
    topics = Topics(
        *(getattr(spec.topics, role) or f"{file.name}.{name}.{role.replace('_', '-')}" for role in Topics._fields)
    )
    if spec.topics.timings is False:
        topics = topics._replace(timings=None)
    check_codec(spec, variants, file.workflows, source, where)
    return Endpoint(name, topics, tuple(primaries), tuple(one for one in variants if one.shadows), spec)


def _check_weights(variants: Sequence[Variant], where: Where, source: Source) -> None:
    usual = [variant for variant in variants if not variant.match] or variants
    if not any(variant.weight for variant in usual):
        raise source.error(where, f"all weights are zero: {', '.join(variant.name for variant in usual)}")
    untagged = [variant for variant in variants if not variant.partitions]
    if len(untagged) > 1 and not any(variant.weight and not variant.match for variant in untagged):
        raise source.error(
            where,
            f"{', '.join(variant.name for variant in untagged)} share the untagged partitions, so one of them must "
            "take any request there: give it a weight above zero and no match",
        )


def _variant(
    tag: str,
    own: VariantSpec,
    layers: Mapping[Where, VariantSettings],
    workflows: Mapping[str, WorkflowSpec],
    source: Source,
) -> Variant:
    merged: dict[str, Any] = {}
    for where, layer in layers.items():
        if layer.workflow is not None and layer.workflow not in workflows:
            raise source.error(
                (*where, "workflow"), f'no workflow "{layer.workflow}"; {suggest(layer.workflow, workflows)}'
            )
        with source.blame((*where, "allow"), "allow"):
            _allowed(layer.allow, workflows)
        merged = _merge(merged, layer.model_dump(include=set(VariantSettings.model_fields), exclude_unset=True))
    settings = VariantSettings.model_validate(merged)
    if settings.workflow is None:
        raise source.error(where, f'variant "{tag}" of endpoint "{where[1]}" names no workflow')
    partitions = own.partitions or frozenset()
    weight = (len(partitions) or 1) if own.weight is None else own.weight
    return Variant(
        tag,
        settings.workflow,
        partitions,
        weight,
        own.match,
        own.shadows,
        settings.timeout_ms,
        settings.op_timeout_ms,
        settings.batch,
        settings.client,
        tuple(dict.fromkeys([settings.workflow, *settings.allow.workflows])),
        _allowed(settings.allow, workflows),
        bool(settings.allow.workflows or settings.allow.nodes),
    )


def _allowed(allow: AllowSpec, workflows: Mapping[str, WorkflowSpec]) -> tuple[tuple[str, str], ...]:
    pairs = [entry.partition(".")[::2] for entry in allow.nodes]
    for workflow, node in [*((name, "") for name in allow.workflows), *pairs]:
        if workflow not in workflows:
            raise ValueError(f'no workflow "{workflow}"; {suggest(workflow, workflows)}')
        if node and node not in workflows[workflow].nodes:
            raise ValueError(f'workflow "{workflow}" has no node "{node}"; {suggest(node, workflows[workflow].nodes)}')
    return tuple(
        dict.fromkeys((flow, one) for flow, node in pairs for one in ([node] if node else workflows[flow].nodes))
    )


def _merge(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(under)
    for key, value in over.items():
        merged[key] = _merge(under.get(key, {}), value) if isinstance(value, dict) else value
    return merged


def spell_partitions(partitions: Iterable[int]) -> str:
    """As the service file writes them: 0-4, 7."""
    spans = [[one for _, one in run] for _, run in groupby(enumerate(sorted(partitions)), lambda at: at[1] - at[0])]
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
