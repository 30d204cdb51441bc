"""What a service's nodes share, each opened once a process."""

from pathlib import Path

from headrace.pipeline.engines.backends import Backends
from headrace.pipeline.engines.model import Model
from headrace.pipeline.engines.onnx_model import OnnxModel
from headrace.pipeline.sources import File, locate
from headrace.schemas.errors import suggest
from headrace.schemas.service import Service


class Resources:
    def __init__(self, service: Service, backends: Backends) -> None:
        self.service = service
        self.backends = backends
        self._models: dict[str, Model] = {}

    def path(self, source: str) -> Path:
        """The local path of an `hf://` file, or of one named relative to the service file."""
        return self.locate(source).path

    def locate(self, source: str) -> File:
        return locate(source, self.service.source.folder)

    def model(self, name: str) -> Model:
        specs = self.service.file.models
        if name not in specs:
            raise ValueError(f'no model "{name}"; {suggest(name, specs)}')
        if name not in self._models:
            with self.service.source.blame(("models", name, "source"), f'model "{name}"'):
                file = self.locate(specs[name].source)
                if file.path.suffix == ".plan":
                    self._models[name] = self.backends.read_plan(name, specs[name], file)
                else:
                    self._models[name] = OnnxModel.from_file(name, specs[name], file)
        return self._models[name]
