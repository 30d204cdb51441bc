"""A caller's inputs, in the form that a worker decodes fastest."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.schemas.columns import Columns
from headrace.schemas.inputs import read_inputs
from headrace.schemas.service.workflow_spec import WorkflowSpec
from headrace.schemas.tensors import to_tensor, wire_dtype


class InputEncoder:
    """Raises `RequestError` for inputs that don't fit the workflow."""

    def __init__(self, workflow: WorkflowSpec) -> None:
        self.specs = workflow.inputs
        self._plain = [
            (
                name,
                None if spec.shape else {"str": str, "bytes": bytes}.get(spec.dtype),
                spec.type.numeric and wire_dtype(spec.dtype),
                spec.shape,
            )
            for name, spec in workflow.inputs.items()
        ]

    def row(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Values that already have their declared type need no closer look."""
        ready = {}
        for name, text, dtype, shape in self._plain if type(inputs) is dict and len(inputs) == len(self._plain) else ():
            value = inputs.get(name)
            if type(value) is text:
                ready[name] = value
            elif type(value) is np.ndarray and dtype is not False and value.dtype == dtype and value.shape == shape:
                ready[name] = value.tobytes()
        return ready if len(ready) == len(self._plain) else self.columns(read_inputs(inputs, self.specs, None), False)

    def columns(self, columns: Columns, has_rows: bool) -> dict[str, Any]:
        inputs = {}
        for name, column in columns.items():
            value = column if has_rows and not self.specs[name].shared else column[0]
            if self.specs[name].type.numeric:
                tensor = to_tensor(value, json=False)
                value = tensor.data if tensor.offsets is None else tensor
            inputs[name] = value
        return inputs
