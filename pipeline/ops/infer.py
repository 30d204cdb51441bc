"""`infer`: one of the service's models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from headrace.pipeline.engines.chain import Bounds
from headrace.pipeline.engines.model import Model
from headrace.pipeline.op import EngineOp, Types, register
from headrace.pipeline.versions.resources import Resources
from headrace.schemas.columns import ColumnType
from headrace.schemas.errors import suggest


@dataclass(frozen=True)
class InferConfig:
    model: str


@register("infer")
class Infer(EngineOp[InferConfig]):
    def input_names(self, resources: Resources) -> Sequence[str]:
        return list(resources.loaded_model(self.config.model).inputs)

    def model(self, inputs: Types, resources: Resources) -> Model:
        return resources.loaded_model(self.config.model)

    def bounds(self, model: Model, takes: Mapping[str, ColumnType]) -> Mapping[str, Bounds]:
        """A graph shows its tables, unless they are inside a loop or a branch. A plan does not."""
        counts = model.spec.ids
        for name in counts.keys() - takes.keys():
            raise ValueError(f'model "{model.name}" has no input "{name}" for its ids; {suggest(name, takes)}')
        for name, kind in takes.items() if model.hides_tables else ():
            if kind.dtype in ("int32", "int64") and not (kind.bound or kind.is_mask or name in counts):
                raise ValueError(
                    f'the tables of model "{model.name}" can\'t be seen, so an id outside one would get nonsense. Give '
                    f"it ids: {{{name}: N}} for a table of N entries, or ids: {{{name}: null}} if these are not ids"
                )
        return {
            name: Bounds(0, count - 1, f"holds an id outside the model's table, which has the ids 0 to {count - 1}")
            for name, count in counts.items()
            if count
        }
