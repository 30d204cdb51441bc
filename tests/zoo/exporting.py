"""A transformers model as an ONNX file with a service around it, and how far its answers are from the library's."""

import logging
import math
import warnings

import numpy as np
import torch

MASKED = ("input_ids", "attention_mask")
TYPED = (*MASKED, "token_type_ids")
POSITIONED = (*MASKED, "position_ids")
#: float32 sums in another order stay well below this, and one padded position that leaks goes well above it.
TOLERANCE = 1e-3


def outputs_of(model, inputs, names):
    """`next_logits` stands for the logits at the last position."""
    if "next_logits" in names:
        return {"next_logits": model(**inputs, logits_to_keep=1).logits[:, -1]}
    outputs = model(**inputs)
    return {name: outputs[name] for name in names}


def answer_alone(model, inputs, names):
    with torch.no_grad():
        return {name: output[0].numpy() for name, output in outputs_of(model, inputs, names).items()}


class _Positional(torch.nn.Module):
    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors):
        inputs = dict(zip(self.inputs, tensors, strict=True))
        return tuple(outputs_of(self.model, inputs, self.outputs).values())


def text_sample(names, rows=2):
    """Its last row is padded, or a tracer might leave the mask out."""
    mask = torch.ones(rows, 9, dtype=torch.int64)
    mask[-1, -2:] = 0
    sample = {
        "input_ids": torch.tensor([[0, 4, 5, 6, 7, 8, 2, 9, 9]] * rows),
        "attention_mask": mask,
        "token_type_ids": torch.zeros_like(mask),
        "position_ids": torch.arange(9).repeat(rows, 1),
    }
    return {name: sample[name] for name in names}


def export(model, sample, outputs, path, dynamo=False, opset=None):
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    axes = {name: {0: "rows"} if name == "pixel_values" else {0: "rows", 1: "length"} for name in sample}
    if dynamo:
        shapes = {"dynamic_shapes": (tuple(axes.values()),)}
    else:
        shapes = {"dynamic_axes": axes | {name: {0: "rows"} for name in outputs}}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            _Positional(model, list(sample), outputs).eval(),
            tuple(sample.values()),
            path,
            input_names=list(sample),
            output_names=list(outputs),
            dynamo=dynamo,
            opset_version=opset,
            external_data=False,
            verbose=False,
            **shapes,
        )


def node(op, reads, **config):
    return {"op": op, "reads": reads} | ({"config": config} if config else {})


def service(name, model, inputs, nodes, outputs):
    """Its model, workflow and endpoint are all called `main`."""
    return {
        "name": name,
        "kafka": {"brokers": "${KAFKA_BROKERS:-localhost:9092}"},
        "models": {"main": model},
        "workflows": {"main": {"inputs": inputs, "nodes": nodes, "outputs": outputs}},
        "endpoints": {"main": {"workflow": "main"}},
    }


def relative_error(got, expected):
    """Of one row's worst output: its largest difference over its largest value. A wrong shape or a NaN is infinite."""

    def error(one, other):
        if one.shape != other.shape or not np.isfinite(one).all():
            return math.inf
        return float(np.abs(one - other).max() / np.abs(other).max())

    return max(error(np.asarray(got[name]), expected[name]) for name in expected)
