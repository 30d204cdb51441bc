from dataclasses import dataclass

import numpy as np

from headrace.pipeline import Batch, Columns, Op, register


@dataclass(frozen=True)
class ClipConfig:
    limit: float = 1.0


@register("clip")
class Clip(Op[ClipConfig]):
    inputs = ("x",)
    outputs = ("y",)

    def process(self, batch: Batch) -> Columns:
        x = batch["x"]  # every row of the batch at once, read-only
        batch.reject(np.isnan(x).any(axis=1), "x holds NaN")
        return {"y": x.clip(-self.config.limit, self.config.limit)}
