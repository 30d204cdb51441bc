"""One endpoint's figures, drawn for a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

from headrace.worker.reports import findings
from headrace.worker.reports.findings import spell_number, spell_share, spell_time
from headrace.worker.reports.summary import Spread, VariantSummary, summarise
from headrace.worker.reports.watch import Sighting

_BAR = 10
_WORKERS_SHOWN = 8
_PERCENTILES = ("p50", "p95", "p99")


def printable(text: str) -> str:
    """Text from a topic must not drive the terminal."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


@dataclass(frozen=True)
class Fitted:
    """As much as the screen holds, and a last line that says what it doesn't."""

    view: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = console.render_lines(self.view, options.update(height=None), pad=False)
        while lines and not any(segment.text.strip() for segment in lines[-1]):
            lines.pop()
        shown = lines if len(lines) <= console.height else lines[: console.height - 1]
        for line in shown:
            yield from (*line, Segment.line())
        if hidden := len(lines) - len(shown):
            advice = f"{hidden} more lines: use --once, a taller terminal, or name one endpoint"
            yield Text(advice, "reverse", no_wrap=True, overflow="ellipsis")


def draw(seen: Sighting, compact: bool = False) -> Iterator[RenderableType]:
    """A compact view leaves out the sentences that only restate its tables."""
    variants = summarise(seen)
    yield Text.assemble((f"endpoint {seen.endpoint.name}", "bold"), f"  lag {sum(seen.lag.values()):,}")
    yield Text(" ".join([findings.coverage(seen), *findings.caveats(seen)]), "dim")
    comparisons = () if compact else findings.comparisons(variants)
    for subject, said in (*findings.causes(seen, variants, only_trouble=compact), *comparisons):
        yield Text.assemble((printable(subject), "bold cyan"), ": ", printable(said))
    figures = ("req/s", "lag", "failed", "rows/batch", *_PERCENTILES)
    yield from _table(("variant",), figures, map(_variant_row, variants))
    if any(one.shadows and one.traffic.requests for one in variants):
        yield Text("? A shadow may be failing: headrace report checks its results.", "dim")
    yield from _table(("variant", "node"), (*_PERCENTILES, "a row", "op time"), _node_rows(variants))
    yield from _table(("variant", "worker"), ("req/s", *_PERCENTILES, "a row"), _worker_rows(variants))
    yield Text()


def _table(names: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[RenderableType]:
    table = Table(
        *(Column(name, overflow="fold") for name in names),
        *(Column(name, justify="right", no_wrap=True) for name in figures),
        box=None,
        pad_edge=False,
        collapse_padding=True,
        padding=(0, 2),
    )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if table.row_count:
        yield from (Text(), table)


def _percentiles(spread: Spread | None) -> list[str]:
    return [spell_time(getattr(spread, name)) if spread else "-" for name in _PERCENTILES]


def _variant_row(variant: VariantSummary) -> list[str]:
    traffic, failed = variant.traffic, variant.failed_share
    return [
        f"{variant.name} (shadow)" if variant.shadows else variant.name,
        spell_number(traffic.per_second) if traffic.batches else "-",
        "-" if variant.lag is None else f"{variant.lag:,}",
        ("?" if traffic.requests else "-") if failed is None else spell_share(failed),
        spell_number(findings.rows_a_batch(traffic)) if traffic.batches else "-",
        *_percentiles(traffic.latency),
    ]


def _node_rows(variants: Iterable[VariantSummary]) -> Iterator[list[str]]:
    for variant in variants:
        if variant.traffic.queue:
            yield [variant.name, "(queue)", *_percentiles(variant.traffic.queue), "", ""]
        several = len({node.workflow for node in variant.nodes}) > 1
        for node in variant.nodes:
            name = f"{node.workflow}.{node.name}" if several else node.name
            share = f"{'█' * round(node.share * _BAR)} {spell_share(node.share):>5}"
            yield ["", name, *_percentiles(node.time), spell_time(node.total_ns / max(node.rows, 1)), share]


def _worker_rows(variants: Iterable[VariantSummary]) -> Iterator[list[str]]:
    """Slowest first, where there are several to compare."""
    for variant in (one for one in variants if len(one.workers) > 1):
        workers = sorted(variant.workers, key=lambda one: -one.latency.p99 if one.latency else 0)
        for one in workers[:_WORKERS_SHOWN]:
            row_time = "-" if one.row_ns is None else spell_time(one.row_ns)
            yield [variant.name, one.name, spell_number(one.per_second), *_percentiles(one.latency), row_time]
        if faster := workers[_WORKERS_SHOWN:]:
            yield [variant.name, f"and {len(faster)} faster"]
