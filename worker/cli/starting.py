"""The commands that need no Kafka cluster."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from headrace.worker.cli.options import Backend, BackendOption, File

commands = typer.Typer()


class Drawing(StrEnum):
    text = "text"
    mermaid = "mermaid"
    dot = "dot"


@commands.command()
def demo(
    query: Annotated[str | None, typer.Option(help="A sentence of your own to search for.")] = None,
    backend: BackendOption = Backend.auto,
) -> None:
    """Embed real text through an embedded broker, and show results and timings."""
    from headrace.worker.commands.demo import demo

    demo(query, backend.value)


@commands.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a small working service with one custom op, to edit."""
    from headrace.worker.commands.init import init

    init(folder)


@commands.command()
def broker() -> None:
    """Run the embedded broker for local work, and print its address."""
    from headrace.worker.commands.broker import broker

    broker()


@commands.command()
def check(file: File, form: Annotated[Drawing, typer.Option("--format")] = Drawing.text) -> None:
    """Validate a service without Kafka or a GPU, and draw its workflows."""
    from headrace.worker.commands.check import check

    check(file, form.value)


@commands.command()
def schema() -> None:
    """Print the service file's JSON Schema, for editors."""
    import json

    from headrace.schemas.service.service_file import ServiceFile

    print(json.dumps(ServiceFile.model_json_schema(), indent=2))
