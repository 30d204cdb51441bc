"""`headrace table`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from headrace.worker.cli.options import File

commands = typer.Typer(help="Load a table of vectors, or show one.", no_args_is_help=True, rich_markup_mode=None)


class Stored(StrEnum):
    float32 = "float32"
    float16 = "float16"
    uint8 = "uint8"


TableName = Annotated[str, typer.Argument(metavar="TABLE")]


@commands.command("load")
def load_table(
    file: File,
    name: TableName,
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A .npy, .npz, .parquet or .csv file.")],
    dtype: Annotated[Stored, typer.Option(help="How to store the values.")] = Stored.float32,
    id_column: Annotated[str | None, typer.Option(metavar="NAME", help="Default: id, or in an .npz, ids.")] = None,
    text_ids: Annotated[bool, typer.Option("--text-ids", help="Read a CSV file's ids as text.")] = False,
    reshape: Annotated[bool, typer.Option("--reshape", help="Allow another width, or another kind of id.")] = False,
    version: Annotated[int | None, typer.Option(metavar="N", min=1, help="Default: one more than the highest.")] = None,
) -> None:
    """Load a new version, which goes live whole or not at all."""
    from headrace.worker.commands.table import load

    load(file, name, source, dtype.value, id_column, text_ids, reshape, version or 0)


@commands.command("show")
def show_table(file: File, name: TableName) -> None:
    """Show the live version's size and format."""
    from headrace.worker.commands.table import show

    show(file, name)
