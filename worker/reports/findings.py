"""The figures as sentences: what they cover, where the time goes, and how the variants compare."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from operator import attrgetter
from statistics import median

from headrace.schemas.service.endpoints import Endpoint, spell_partitions
from headrace.worker.reports.differences import Differences
from headrace.worker.reports.summary import Traffic, VariantSummary
from headrace.worker.reports.watch import Sighting

LATENCY = (
    "Latency is a batch's longest wait in the worker's queue, plus the time from its first op's start to its last "
    "one's end. It leaves out time in Kafka, decoding, any wait for a thread, encoding and publishing."
)
_FEW_BATCHES = 30
_SAME, _SIMILAR, _UNLIKE = 1.05, 1.25, 2


def spell_time(ns: float) -> str:
    unit, size = next((pair for pair in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)) if ns >= pair[1] * 0.9995), ("ns", 1))
    return f"{spell_number(ns / size)} {unit}"


def spell_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.3g}"


def spell_share(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"


def coverage(seen: Sighting) -> str:
    name, window = seen.endpoint.topics.timings, seen.window
    if not name:
        return "Timings are switched off (topics.timings: false), so only lag can be shown."
    if not seen.batches:
        span = f" from the last {spell_time(window.seconds * 1e9)}" if window.end_ms else ""
        until = "" if seen.until_ms is None else f" up to {_spell_moment(seen.until_ms)}"
        return f"No timings{span}{until} {'among the newest records of' if window.cut else 'in'} {name}."
    shadows = {one.name for one in seen.endpoint.shadows}
    own, workers = [one for one in seen.batches if one.variant not in shadows], {one.worker for one in seen.batches}
    again = sum(one.requests for one in seen.batches if one.variant in shadows)
    return (
        f"{_counted(sum(one.requests for one in own), 'request')} in {_counted(len(own), 'batch', 'batches')}"
        f"{f', and {again:,} shadowed,' if again else ''} from {_counted(len(workers), 'worker')}, "
        f"in the {spell_time(window.seconds * 1e9)} to {_spell_moment(window.end_ms)}."
    )


def _spell_moment(ms: int) -> str:
    return f"{datetime.fromtimestamp(min(max(ms / 1000, 0), 2**37), UTC):%Y-%m-%d %H:%M:%S} UTC"


def caveats(seen: Sighting) -> Iterator[str]:
    if seen.window.cut and seen.batches:
        yield "That is less time than was asked for: the older timings are past the limit on how many are read."
    if seen.more_failures:
        yield "There are more dead letters than were read, so failures are undercounted."
    if seen.skipped:
        yield f"Records left out: {', '.join(f'{count:,} {why}' for why, count in sorted(seen.skipped.items()))}."


def causes(seen: Sighting, variants: Sequence[VariantSummary], only_trouble: bool = False) -> Iterator[tuple[str, str]]:
    """For each variant, what its time goes on and what is wrong with it."""
    for variant in variants:
        if said := " ".join((*(() if only_trouble else _shares(variant)), *_trouble(variant, seen.endpoint))):
            yield variant.name, said
    if idle := {number: lag for number, lag in seen.lag.items() if lag and not seen.endpoint.variants_on(number)}:
        yield "no variant", f"Partitions {spell_partitions(idle)} have no tag, and a lag of {sum(idle.values()):,}."


def _shares(variant: VariantSummary) -> Iterator[str]:
    traffic = variant.traffic
    if traffic.latency and traffic.queue and variant.nodes:
        node, queued = max(variant.nodes, key=attrgetter("share")), traffic.queue.mean / max(traffic.latency.mean, 1)
        parts = [f"{node.name} takes {spell_share(node.share)} of op time.", f"Queueing is {queued:.0%} of latency."]
        yield from reversed(parts) if queued > 0.5 else parts


def _trouble(variant: VariantSummary, endpoint: Endpoint) -> Iterator[str]:
    traffic = variant.traffic
    if variant.failures and variant.failed_share:
        code = max(sorted(variant.failures), key=variant.failures.__getitem__)
        how = "most often" if len(variant.failures) > 1 else "all"
        yield f"{spell_share(variant.failed_share)} failed, {how} with {code}."
    if traffic.requests and not traffic.latency:
        yield "No op finished on any of its requests."
    # Lag counts the events that a filter will skip, and timings don't.
    lag = variant.lag if endpoint.topics.timings and not endpoint.spec.filter else None
    if lag and not traffic.requests:
        yield f"It ran nothing and has a lag of {lag:,}: is a worker serving it?"
    # Offsets are committed now and then, so a little lag is no backlog.
    elif lag and (seconds := lag / traffic.per_second) > 2:
        yield f"Its lag of {lag:,} is {spell_time(seconds * 1e9)} of work at this rate."
    rates = sorted((one.row_ns, one.name) for one in variant.workers if one.row_ns and one.batches >= _FEW_BATCHES)
    if len(rates) > 1 and (ratio := rates[-1][0] / median(ns for ns, _ in rates[:-1])) >= _UNLIKE:
        yield f"Worker {rates[-1][1]} takes {ratio:.1f} times as long a row as the others."


def comparisons(variants: Sequence[VariantSummary], shadows: Sequence[Differences] = ()) -> Iterator[tuple[str, str]]:
    """A shadow is held against its primary, and any other variant against the first that has traffic."""
    busy = {one.name: one for one in variants if one.traffic.requests}
    first = next((name for name, one in busy.items() if not one.shadows), "")
    for variant in variants:
        base = variant.shadows or first
        # Answers go before speed, since a broken shadow is often a fast one.
        said = [sentence for one in shadows if one.shadow == variant.name for sentence in _answers(one)]
        if variant.name in busy and base in busy and base != variant.name:
            said += _compare(variant, busy[base])
        if said:
            yield f"{variant.name} against {base}", " ".join(said)


def _answers(found: Differences) -> Iterator[str]:
    if found.obstacle:
        yield f"Its failures and outputs are unknown. {found.obstacle}"
        return
    failures = {
        "It alone": found.only_shadow_failed,
        f"{found.primary} alone": found.only_primary_failed,
        "Both": found.both_failed,
    }
    for who, count in failures.items():
        if count:
            yield f"{who} failed {count:,} of {_counted(found.paired, 'paired request')}."
    for one in found.outputs:
        said = f"Output {one.name} is identical in {one.identical:,} of {one.compared:,}"
        if (far := one.relative) and far.max:
            said += f", and differs by {spell_share(far.p50)} at p50 and {spell_share(far.p99)} at p99"
        yield f"{said}; {one.unlike:,} unlike in shape, type or NaNs." if one.unlike else f"{said}."
    if not found.outputs:
        yield "The two have no output to compare."


def _compare(variant: VariantSummary, base: VariantSummary) -> Iterator[str]:
    own, other = variant.traffic, base.traffic
    if own.latency and other.latency:
        p50, p99 = _change(own.latency.p50, other.latency.p50), _change(own.latency.p99, other.latency.p99)
        yield f"p50 is {p50}, p99 {p99}, and run time a row {_change(own.row_ns or 0, other.row_ns or 0)}."
    if variant.failed_share is not None and base.failed_share is not None:
        shares = f"{spell_share(variant.failed_share)} of requests failed, against {spell_share(base.failed_share)}."
        yield shares if variant.failed_share or base.failed_share else "Neither had a failure."
    sizes = rows_a_batch(own), rows_a_batch(other)
    if (fewest := min(own.batches, other.batches)) < _FEW_BATCHES:
        yield f"That rests on only {_counted(fewest, 'batch', 'batches')}."
    elif max(sizes) > _SIMILAR * min(sizes) > 0:
        size, base_size = map(spell_number, sizes)
        yield f"Batch size affects these times: {size} {'row' if size == '1' else 'rows'} against {base_size}."


def rows_a_batch(traffic: Traffic) -> float:
    return traffic.rows / max(traffic.batches, 1)


def _change(value: float, base: float) -> str:
    ratio = max(value, 1) / max(base, 1)
    if 1 / _SAME < ratio < _SAME:
        return "about the same"
    if ratio >= _UNLIKE:
        return f"{spell_number(round(ratio, 1))} times as high"
    return f"{min(abs(ratio - 1), 0.99):.0%} {'higher' if ratio > 1 else 'lower'}"


def _counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"
