"""The commands that serve, and look after, a service's topics."""

from typing import Annotated

import typer

from headrace.worker.cli.options import Backend, BackendOption, File, Gpu

commands = typer.Typer()


@commands.command()
def topics(
    file: File,
    create: Annotated[bool, typer.Option("--create", help="Create the topics that are missing.")] = False,
    partitions: Annotated[
        int | None, typer.Option(min=1, help="For new topics. Default: as many as the tags need, or else 6.")
    ] = None,
    replicas: Annotated[int | None, typer.Option(min=1, help="For new topics. Default: one a broker, up to 3.")] = None,
) -> None:
    """Show a service's topics, tags and lag, or create the topics."""
    from headrace.worker.commands.topics import topics

    topics(file, create, partitions, replicas)


@commands.command()
def run(
    file: File,
    variant: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Serve only this variant. May be repeated.")
    ] = None,
    backend: BackendOption = Backend.auto,
    gpu: Gpu = None,
    http: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve /healthz, /readyz and /metrics.")] = None,
    processes: Annotated[int | None, typer.Option(min=1, max=256, help="Overrides worker.processes.")] = None,
    endpoint: Annotated[str | None, typer.Option(metavar="NAME", help="Serve only this endpoint.")] = None,
    group: Annotated[str | None, typer.Option(metavar="NAME", help="Backfill, in this consumer group.")] = None,
    results: Annotated[str | None, typer.Option(metavar="TOPIC", help="Where a backfill's results go.")] = None,
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="TIME", help="Where a new backfill begins: earliest, or an ISO 8601 time."),
    ] = None,
    max_rate: Annotated[float | None, typer.Option(min=0.001, max=1e9, help="The most requests a second.")] = None,
    until_end: Annotated[
        bool, typer.Option("--until-end", help="Show progress, and exit once what the topic now holds is answered.")
    ] = False,
) -> None:
    """Serve a service's endpoints until SIGTERM or Ctrl-C."""
    from headrace.worker.commands.run import run
    from headrace.worker.process.scope import Backfill, Scope

    scope = Scope(variant or [], endpoint, Backfill.of(group, results, start), max_rate, until_end)
    run(file, scope, backend.value, gpu, http, processes)


@commands.command()
def replay(
    file: File,
    endpoint: Annotated[str | None, typer.Argument(metavar="[ENDPOINT]", help="Default: every endpoint.")] = None,
    send: Annotated[bool, typer.Option("--send", help="Resend them. Without this they are only listed.")] = False,
    code: Annotated[list[str] | None, typer.Option(help="Only this error code. May be repeated.")] = None,
    op: Annotated[list[str] | None, typer.Option(metavar="NODE", help="Only failures in this node.")] = None,
    variant: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this variant's.")] = None,
    ids: Annotated[list[str] | None, typer.Option("--id", help="Only the request with this id.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only failures from this ISO 8601 time on. Default zone: UTC.")
    ] = None,
    to: Annotated[str | None, typer.Option(metavar="NAME", help="Resend to this variant instead.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Include requests that failed again after a replay.")] = False,
) -> None:
    """List dead letters by cause, and resend chosen ones."""
    from headrace.worker.commands.replay import replay

    replay(file, endpoint, send, {"code": code, "op": op, "variant": variant, "id": ids}, since, to, again)
