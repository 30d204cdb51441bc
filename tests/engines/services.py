"""The services that the engine tests run, and their expected answers in plain numpy."""

import numpy as np

from tests.support import models

SCORER = """
models: {scorer: {source: scorer.onnx, max_rows: 64}}
workflows:
  main:
    inputs: {x: {dtype: float32, shape: [32]}}
    nodes: {scorer: {op: infer, reads: request, config: {model: scorer}}}
    outputs: {score: scorer.score}
"""

# Two models in one stage, each followed by more, and joined again.
ENSEMBLE = """
worker: {threads: 2}
models:
  one: {source: one.onnx, max_rows: 16}
  two: {source: two.onnx}
  join: {source: join.onnx}
workflows:
  main:
    inputs: {x: {dtype: float32, shape: [32]}}
    nodes:
      one: {op: infer, reads: request, config: {model: one}}
      two: {op: infer, reads: request, config: {model: two}}
      joined: {op: infer, reads: {a: one.score, b: two.score}, config: {model: join}}
      sign: {op: normalize, reads: {x: one.score}}
    outputs: {both: joined.both, sign: sign.y}
"""


def ensemble_models(folder):
    models.scorer(folder / "one.onnx", seed=1)
    models.scorer(folder / "two.onnx", seed=2)
    models.save(
        folder / "join.onnx", "(float[n, 1] a, float[n, 1] b) => (float[n, 2] both) {both = Concat<axis = 1>(a, b)}"
    )


def ensemble_answers(x):
    return np.concatenate([models.scores(x, 1), models.scores(x, 2)], axis=1)


def embedder(folder, model="", tokens="max_length: 100"):
    return f"""
models: {{encoder: {{source: {folder}/encoder.onnx, max_rows: 32, {model}}}}}
worker: {{threads: 2}}
workflows:
  main:
    inputs: {{text: str}}
    nodes:
      tokens: {{op: tokenize, reads: request, config: {{tokenizer: {folder}/tokenizer.json, {tokens}}}}}
      encoder: {{op: infer, reads: tokens, config: {{model: encoder}}}}
      pooled: {{op: mean_pool, reads: {{x: encoder.last_hidden_state, mask: tokens.attention_mask}}}}
      unit: {{op: normalize, reads: {{x: pooled.y}}}}
    outputs: {{embedding: unit.y}}
"""


def one_model(folder, graph, x, outputs=("y",), model="", **weights):
    """A service that feeds the input `x`, of the given form, to one graph."""
    models.save(folder / "model.onnx", graph, **weights)
    return f"""
models: {{only: {{source: model.onnx, {model}}}}}
worker: {{threads: 1}}
workflows:
  main:
    inputs: {{x: {x}}}
    nodes: {{only: {{op: infer, reads: request, config: {{model: only}}}}}}
    outputs: {{{", ".join(f"{name}: only.{name}" for name in outputs)}}}
"""


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
