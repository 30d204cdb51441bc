"""A service: its file, validated, with each endpoint's topics and variants worked out."""

import copy
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Self

from headrace.schemas.errors import ServiceError, suggest
from headrace.schemas.service.endpoints import Endpoint, read_endpoint
from headrace.schemas.service.service_file import ServiceFile
from headrace.schemas.service.source import Source, read_yaml
from headrace.schemas.service.workflow_spec import WorkflowSpec


class Service:
    def __init__(self, data: object, source: Source) -> None:
        self.source = source
        #: The file as it was read, with its variables filled in.
        self.data = data
        self.file = source.validate(ServiceFile, data)
        self.name = self.file.name
        self.endpoints = {name: read_endpoint(name, self.file, source) for name in self.file.endpoints}
        self._check_topics()
        self._check_together()

    @classmethod
    def from_file(cls, path: str | PathLike[str], for_client: bool = False) -> Self:
        """`for_client` leaves out what only a worker reads, whose variables a caller need not have."""
        path = Path(path)
        try:
            content = path.read_bytes()
        except OSError as error:
            raise ServiceError(f"{path}: can't read the service file: {error.strerror}") from None
        source = Source(str(path), path.absolute().parent, for_client)
        return cls(read_yaml(content, source), source)

    @classmethod
    def from_string(cls, text: str, for_client: bool = False) -> Self:
        source = Source("<service>", Path.cwd(), for_client)
        return cls(read_yaml(text, source), source)

    @classmethod
    def from_dict(cls, data: Mapping[str, object]) -> Self:
        return cls(data, Source("<service>", Path.cwd()))

    def with_worker(self, **options: int | str | None) -> Self:
        """Takes a command's options, of which None leaves the file's setting."""
        given = {name: value for name, value in options.items() if value is not None}
        return self._with(worker=self.file.worker.model_copy(update=given)) if given else self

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

    def _check_together(self) -> None:
        models, tables, seen = self.file.models, self.file.tables, set[str]()
        for at, name in ((at, name) for at, names in enumerate(self.file.together) for name in names):
            with self.source.blame(("together", at), "together"):
                if name not in models and name not in tables:
                    raise ValueError(f'no model or table "{name}"; {suggest(name, [*models, *tables])}')
                if name in models and name in tables:
                    raise ValueError(f'"{name}" is both a model and a table; rename one')
                if name in tables and tables[name].plain:
                    raise ValueError(f'table "{name}" is plain, and so has no versions')
                if name in seen:
                    raise ValueError(f'"{name}" is listed twice; put all that go with it in one list')
            seen.add(name)

    def _check_topics(self) -> None:
        uses: dict[str, tuple[str, str]] = {}
        for name, endpoint in self.endpoints.items():
            roles = [
                *((topic, role, ("topics", role)) for role, topic in endpoint.topics._asdict().items() if topic),
                *((topic, "results", ("reply_topics",)) for topic in endpoint.reply_topics),
                *((endpoint.results_of(one), "shadow's results", ("variants", one.name)) for one in endpoint.shadows),
            ]
            for topic, role, place in roles:
                if topic in uses and (role == "requests" or role != uses[topic][1]):
                    message = f'the topic "{topic}" already holds the {uses[topic][1]} of "{uses[topic][0]}"'
                    raise self.source.error(("endpoints", name, *place), message)
                uses[topic] = (name, role)
