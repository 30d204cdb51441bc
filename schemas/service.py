"""A service: its file, validated, with each endpoint's topics and variants worked out."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

from headrace.schemas.errors import ServiceError, suggest
from headrace.schemas.service_file import (
    BatchSpec,
    EndpointSpec,
    ServiceFile,
    VariantSettings,
    VariantSpec,
    WorkflowSpec,
)
from headrace.schemas.source import Source, Where, read_yaml


class Topics(NamedTuple):
    requests: str
    results: str
    timings: str
    dead_letters: str


@dataclass(frozen=True)
class Variant:
    name: str
    workflow: str
    #: Empty for the variant that serves the untagged partitions.
    partitions: frozenset[int]
    timeout_ms: int
    batch: BatchSpec


@dataclass(frozen=True)
class Endpoint:
    name: str
    topics: Topics
    variants: tuple[Variant, ...]
    keep_headers: tuple[str, ...]

    def variant_on(self, partition: int) -> Variant | None:
        """The variant that serves a partition, if one does."""
        tagged = (variant for variant in self.variants if partition in variant.partitions)
        untagged = (variant for variant in self.variants if not variant.partitions)
        return next(tagged, None) or next(untagged, None)

    @property
    def min_partitions(self) -> int:
        return 1 + max(max(variant.partitions, default=0) for variant in self.variants)


class Service:
    def __init__(self, data: object, source: Source) -> None:
        self.source = source
        self.file = source.validate(ServiceFile, data)
        self.name = self.file.name
        self.endpoints = {name: self._endpoint(name, spec) for name, spec in self.file.endpoints.items()}
        self._check_topics()

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        path = Path(path)
        try:
            content = path.read_bytes()
        except OSError as error:
            raise ServiceError(f"{path}: can't read the service file: {error.strerror}") from None
        source = Source(str(path), path.absolute().parent)
        return cls(read_yaml(content, source), source)

    def on_gpu(self, index: int | None) -> Self:
        if index is None:
            return self
        return self._with(worker=self.file.worker.model_copy(update={"gpu": index}))

    def on_brokers(self, address: str) -> Self:
        return self._with(kafka=self.file.kafka.model_copy(update={"brokers": (address,)}))

    def without_backends(self) -> Self:
        """With every model left to the worker's backend."""
        models = self.file.models.items()
        return self._with(models={name: spec.model_copy(update={"backend": None}) for name, spec in models})

    def _with(self, **sections: object) -> Self:
        changed = copy.copy(self)
        changed.file = self.file.model_copy(update=sections)
        return changed

    def workflow(self, name: str) -> WorkflowSpec:
        if name not in self.file.workflows:
            raise self.source.error(("workflows",), f'no workflow "{name}"; {suggest(name, self.file.workflows)}')
        return self.file.workflows[name]

    def endpoint(self, name: str) -> Endpoint:
        if name not in self.endpoints:
            raise self.source.error(("endpoints",), f'no endpoint "{name}"; {suggest(name, self.endpoints)}')
        return self.endpoints[name]

    def _endpoint(self, name: str, spec: EndpointSpec) -> Endpoint:
        where = ("endpoints", name)
        variants: list[Variant] = []
        for tag, own in (spec.variants or {"default": VariantSpec()}).items():
            place = (*where, "variants", tag)
            variant = self._variant(tag, {where: spec, (*where, "defaults"): spec.defaults, place: own}, own)
            for other in variants:
                pair = f'variants "{other.name}" and "{tag}"'
                if both := variant.partitions & other.partitions:
                    raise self.source.error((*place, "partitions"), f"{pair} both tag partition {min(both)}")
                if not variant.partitions and not other.partitions:
                    raise self.source.error(place, f"{pair} have nothing to choose by; give them partitions")
            variants.append(variant)
        topics = (
            getattr(spec.topics, role) or f"{self.name}.{name}.{role.replace('_', '-')}" for role in Topics._fields
        )
        return Endpoint(name, Topics(*topics), tuple(variants), spec.keep_headers)

    def _variant(self, tag: str, layers: Mapping[Where, VariantSettings], own: VariantSpec) -> Variant:
        merged: dict[str, Any] = {}
        for where, layer in layers.items():
            if layer.workflow is not None and layer.workflow not in self.file.workflows:
                hint = suggest(layer.workflow, self.file.workflows)
                raise self.source.error((*where, "workflow"), f'no workflow "{layer.workflow}"; {hint}')
            given = layer.model_dump(include=set(VariantSettings.model_fields), exclude_unset=True)
            merged = _merge(merged, given)
        settings = VariantSettings.model_validate(merged)
        if settings.workflow is None:
            raise self.source.error(where, f'variant "{tag}" of endpoint "{where[1]}" names no workflow')
        partitions = own.partitions or frozenset()
        return Variant(tag, settings.workflow, partitions, settings.timeout_ms, settings.batch)

    def _check_topics(self) -> None:
        uses: dict[str, tuple[str, str]] = {}
        for name, endpoint in self.endpoints.items():
            for role, topic in endpoint.topics._asdict().items():
                if topic in uses and (role == "requests" or role != uses[topic][1]):
                    raise self.source.error(
                        ("endpoints", name, "topics", role),
                        f'the topic "{topic}" already holds the {uses[topic][1]} of "{uses[topic][0]}"',
                    )
                uses[topic] = (name, role)


def _merge(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(under)
    for key, value in over.items():
        merged[key] = _merge(under.get(key, {}), value) if isinstance(value, dict) else value
    return merged


def spell_partitions(partitions: Iterable[int]) -> str:
    """As the service file writes them: 0-4, 7."""
    spans = [[one for _, one in run] for _, run in groupby(enumerate(sorted(partitions)), lambda at: at[1] - at[0])]
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
