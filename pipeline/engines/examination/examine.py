"""A model's verdict: found once for each version, and kept in the cache."""

import logging
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from headrace.pipeline.engines.cache import Cache
from headrace.pipeline.engines.examination.examples import STYLES, is_realistic
from headrace.pipeline.engines.examination.ids import find_id_check
from headrace.pipeline.engines.examination.outputs import is_finite, judge
from headrace.pipeline.engines.examination.probes import probe
from headrace.pipeline.engines.examination.trials import Trials, lengths_to_try
from headrace.pipeline.engines.model import Model
from headrace.pipeline.engines.onnx_model import OnnxModel
from headrace.pipeline.engines.verdict import Feeding, Output, Verdict
from headrace.schemas.columns import ColumnType

log = logging.getLogger(__name__)

# Part of every verdict's key. Raise it when a change in this package changes what is found.
_METHOD = 2


def verdict_on(model: Model, takes: Mapping[str, ColumnType], feedings: Sequence[Feeding], cache: Cache) -> Verdict:
    """Raises `ValueError` where no way of serving it is right."""
    labels = list(dict.fromkeys(kind.lengths for kind in takes.values()))
    # Labels name nodes, and only which of them are equal matters.
    types = {name: vars(kind) | {"lengths": labels.index(kind.lengths)} for name, kind in takes.items()}
    key = [_METHOD, model.digest, types, model.spec.min_length, model.max_length, model.noise]
    verdict = cache.finding(model.name, key, Verdict, lambda: _examine(model, takes, feedings))
    if not verdict.outputs:
        raise ValueError(next(iter(verdict.unreadable.values()), "no output of it is a tensor of numbers or text"))
    return verdict


def _examine(model: Model, takes: Mapping[str, ColumnType], feedings: Sequence[Feeding]) -> Verdict:
    """Rows are on the first dimension along which they leave each other alone, or else on the likeliest."""
    began, verdicts, errors = time.monotonic(), list[Verdict](), []
    for feeding in feedings:
        try:
            verdicts.append(_fed(model, takes, feeding))
        except ValueError as error:
            errors.append(error)
        if verdicts and _batches(verdicts[-1]):
            break
    if not verdicts:
        raise errors[0]
    verdict = max(verdicts, key=_batches)
    if isinstance(model, OnnxModel):
        length = verdict.longest or lengths_to_try(model, takes)[-1]
        verdict = replace(verdict, ids=find_id_check(model.rewritten(verdict.feeding, {}), takes, length))
    log.info("examined a model", extra={"model": model.name, "seconds": round(time.monotonic() - began, 1)})
    return verdict


def _batches(verdict: Verdict) -> bool:
    return any(output.batches for output in verdict.outputs.values())


def _fed(model: Model, takes: Mapping[str, ColumnType], feeding: Feeding) -> Verdict:
    trials = _try(model, takes, feeding)
    if not trials.usual and isinstance(model, OnnxModel) and not feeding.fixed_rows:
        in_company = _try(model, takes, replace(feeding, spare_row=True))
        trials = in_company if in_company.usual else trials
    return _judged(trials) if trials.usual else _as_declared(trials)


def _try(model: Model, takes: Mapping[str, ColumnType], feeding: Feeding) -> Trials:
    """On the first style of examples that it gives finite answers for, or else on the first that it runs."""
    probed, tried = probe(model.rewritten(feeding, {})), []
    for style in STYLES[: 1 if all(map(is_realistic, takes.values())) else None]:
        tried.append(trials := Trials(model, probed, takes, feeding, style))
        if len(trials.usual) > 2 and all(is_finite(trials.usual[0].outputs[name]) for name in model.outputs):
            return trials
    return max(tried, key=lambda trials: len(trials.usual))


def _judged(trials: Trials) -> Verdict:
    outputs, unreadable = {}, {}
    for name in trials.model.outputs:
        try:
            output = judge(name, trials)
            if not isinstance(trials.model, OnnxModel):
                trials.model.rewritten(trials.feeding, {name: output})
            outputs[name] = output
        except ValueError as error:
            unreadable[name] = str(error)
    return Verdict(outputs, unreadable, trials.feeding, trials.lengths[0] or 1, trials.longest, style=trials.style)


def _as_declared(trials: Trials) -> Verdict:
    """A model may rightly refuse generated numbers. With no company and no padding, its answers can't be mixed up."""
    model = trials.model
    because = f"it fails on generated rows, so nothing faster is proven: {trials.error}"
    outputs = {
        name: Output(port.row_shape, batches=False, because=because, finite=False)
        for name, port in model.outputs.items()
        if port.shape and port.row_shape.count(-1) < 2 and (port.shape[0] == 1 or not isinstance(port.shape[0], int))
    }
    if all(map(is_realistic, trials.takes.values())) or trials.feeding.fills or model.least_rows > 1 or not outputs:
        raise ValueError(f"it fails on every example of these inputs: {trials.error}")
    return Verdict(outputs, dict.fromkeys(model.outputs.keys() - outputs.keys(), because), trials.feeding)
