"""TensorRT's answers, measured against ONNX Runtime's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from headrace.pipeline.engines.chain import Chain
from headrace.pipeline.engines.distance import FEWEST_LABELS, distance
from headrace.pipeline.engines.engine import EngineError, NodeFailed
from headrace.pipeline.engines.examination.examples import example_rows
from headrace.pipeline.engines.gpu.buckets import Bucket
from headrace.pipeline.engines.gpu.program import GpuProgram
from headrace.pipeline.engines.onnx_model import OnnxModel
from headrace.pipeline.engines.onnx_runtime import OnnxRuntime
from headrace.pipeline.engines.pieces import Piece, Rows
from headrace.schemas.columns import Array, Column, Indices, Ragged, take

# The reference is slow, and rows are independent: it is run on this many rows of each bucket.
_ROWS_COMPARED = 6


@dataclass(frozen=True)
class Difference:
    output: str
    error: float
    tolerance: float
    bucket: Bucket | None = None

    @property
    def passes(self) -> bool:
        return self.error <= self.tolerance


def measure(output: str, got: Column, want: Column, tolerance: float, bucket: Bucket | None = None) -> Difference:
    return Difference(output, distance(got, want), tolerance, bucket)


def tolerance_of(chains: Iterable[Chain]) -> float:
    calls = [call for chain in chains for call in chain.calls]
    return max(call.model.spec.tolerance for call in [call for call in calls if call.model.version] or calls)


def compare(program: GpuProgram, buckets: Sequence[Bucket]) -> list[Difference]:
    """Fill each bucket with example rows. A prebuilt plan has no reference, so it need only be finite."""
    chain, random = program.chain, np.random.default_rng(0)
    has_onnx = all(isinstance(call.model, OnnxModel) for call in chain.calls)
    tied = {call.writes[name] for call in chain.calls for name in call.tied}
    differences = []
    labels: defaultdict[str, tuple[list[Array], list[Array]]] = defaultdict(lambda: ([], []))
    rounds = -(-FEWEST_LABELS // sum(min(bucket.rows, _ROWS_COMPARED) for bucket in buckets))
    with ExitStack() as stack:
        reference = stack.enter_context(OnnxRuntime(lone_threads=1)).load(chain) if has_onnx else None
        runner = program.open(stack)
        for bucket in [*buckets] * rounds:
            count = min(bucket.rows, chain.max_rows or bucket.rows)
            lengths = np.full(count, min(bucket.length, chain.max_length or bucket.length))
            if chain.padded:
                lengths[1:] = random.integers(np.maximum(lengths[1:] // 2, chain.min_length), lengths[1:] + 1)
            columns = _examples(chain, lengths)
            batch = Rows(chain, columns, count)
            rows = np.unique(np.linspace(0, count - 1, _ROWS_COMPARED).astype(np.int64))
            sample = Rows(chain, {ref: take(column, rows) for ref, column in columns.items()}, len(rows))
            try:
                runner.run([Piece(batch, np.arange(count), bucket.length)])
                if reference:
                    reference.run(sample.cut(reference.capacity, 0))
            except NodeFailed as error:
                raise EngineError(f"can't check the engines on example rows at {bucket}: {error}") from None
            for ref, column in batch.outputs().items():
                if ref in tied:
                    continue
                got = take(column, rows)
                want = sample.outputs()[ref] if reference else [np.nan_to_num(row) for row in got]
                if chain.types[ref].dtype.startswith("float"):
                    differences.append(measure(ref, got, want, tolerance_of([chain]), bucket))
                else:
                    labels[ref][0].extend(got)
                    labels[ref][1].extend(want)
    return differences + [measure(ref, *sides, tolerance_of([chain])) for ref, sides in labels.items()]


def require_agreement(program: GpuProgram) -> None:
    """The short check that an engine passes before it serves."""
    buckets = program.buckets
    for difference in compare(program, sorted({buckets[0], buckets[len(buckets) // 2], buckets[-1]})):
        if not difference.passes:
            cure = "remove precision: fp16" if program.chain.half_precision else "set precision: fp32"
            problem = (
                f"lies {difference.error:.2g} from ONNX Runtime's answer, past the tolerance {difference.tolerance}"
                if math.isfinite(difference.error)
                else "holds NaN or infinity"
            )
            raise EngineError(
                f"on TensorRT, {difference.output} {problem} on example rows; "
                f"{cure}, or give the model backend: onnxruntime"
            )


def _examples(chain: Chain, lengths: Indices) -> dict[str, Column]:
    """A column for each of the chain's inputs."""
    style, takes = max(call.verdict.style for call in chain.calls), {ref: chain.types[ref] for ref in chain.inputs}
    rows = example_rows(takes, lengths.tolist(), style, chain.settings)
    columns = {ref: [row[ref] for row in rows] for ref in takes}
    return {
        ref: Ragged.from_rows(own, takes[ref].axis) if takes[ref].varies else np.stack(own)
        for ref, own in columns.items()
    }
