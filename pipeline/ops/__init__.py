"""The built-in ops. Importing this registers them."""

from headrace.pipeline.ops import infer, tensor_ops, tokenize

__all__ = ["infer", "tensor_ops", "tokenize"]
