"""The commands for Kubernetes."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.worker.cli.options import File

commands = typer.Typer()

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_NAME = (
    rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*",
    "a name of lowercase letters and digits, with hyphens and dots only between them",
)
_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
_AMOUNT = r"(?=[\d.]*[1-9])[0-9]+(\.[0-9]+)?"


def _text(metavar: str, pattern: str, expected: str, help: str) -> Any:
    def parse(value: str) -> str:
        # The value is not quoted back, since it may be a secret in the wrong place.
        if not re.fullmatch(pattern, value, re.DOTALL):
            raise typer.BadParameter(f"expected {expected}")
        return value

    return typer.Option(metavar=metavar, parser=parse, help=help)


def _count(help: str, most: int = 100_000) -> Any:
    return typer.Option(min=1, max=most, metavar="N", help=help)


@commands.command()
def manifests(
    file: File,
    backend: Annotated[
        str,
        _text(
            "tensorrt|onnxruntime",
            "tensorrt|onnxruntime",
            "tensorrt, or onnxruntime for CPUs",
            "tensorrt gives each worker a GPU.",
        ),
    ] = "tensorrt",
    image: Annotated[
        str | None,
        _text(
            "NAME:TAG", r"\w[\w./:@-]*", "an image's name", "Default: headrace-gpu or headrace-cpu, at this version."
        ),
    ] = None,
    namespace: Annotated[
        str | None, _text("NAME", _LABEL, "up to 63 lowercase letters, digits and hyphens", "Default: kubectl's.")
    ] = None,
    cpu: Annotated[
        str | None, _text("CORES", rf"{_AMOUNT}m?", "cores, such as 2 or 500m", "For each worker. Default: 2.")
    ] = None,
    memory: Annotated[
        str | None,
        _text(
            "SIZE",
            rf"{_AMOUNT}[MGT]i?",
            "a size such as 512Mi or 4Gi",
            "For each worker. Default: 2Gi, or 8Gi with a GPU.",
        ),
    ] = None,
    port: Annotated[int, typer.Option(min=1024, max=65535, metavar="N", help="For probes and metrics.")] = 8080,
    env: Annotated[
        list[str] | None,
        _text(
            "NAME=VALUE",
            rf"{_VARIABLE}=[^\ud800-\udfff]*",
            "NAME=VALUE",
            "A variable that is no secret. May be repeated.",
        ),
    ] = None,
    secret_env: Annotated[
        list[str] | None,
        _text("NAME", _VARIABLE, "a variable's name alone", "A variable to take from the Secret. May be repeated."),
    ] = None,
    secret: Annotated[str | None, _text("NAME", *_NAME, "The Secret. Default: the service's name.")] = None,
    service_account: Annotated[
        str | None, _text("NAME", *_NAME, "For the pods, such as one with an IAM role. Default: the namespace's.")
    ] = None,
    include: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Another file or folder for the ConfigMap. May be repeated."),
    ] = None,
    data_claim: Annotated[
        str | None,
        _text("NAME", *_NAME, "The volume claim with the models and tables. Default: SERVICE-data, if need be."),
    ] = None,
    cache_claim: Annotated[
        str | None,
        _text("NAME", *_NAME, "A volume claim for downloads and built engines. Default: each pod's own disk."),
    ] = None,
    replicas: Annotated[int, _count("The fewest workers of each variant, or without KEDA their number.")] = 1,
    max_replicas: Annotated[int | None, _count("The most. Default: one for each of the variant's partitions.")] = None,
    lag: Annotated[int, _count("The waiting requests for each worker that KEDA aims at.", 10**9)] = 1000,
    partitions: Annotated[int | None, _count("Of the request topics. Default: as for `headrace topics`.")] = None,
    topic_replicas: Annotated[int | None, _count("For new topics. Default: one a broker, up to 3.")] = None,
    keda: Annotated[bool, typer.Option(help="Scale on lag. Needs KEDA.")] = True,
    pod_monitor: Annotated[bool, typer.Option(help="Scrape the workers. Needs the Prometheus operator.")] = True,
    topics_job: Annotated[bool, typer.Option(help="Create the topics that are missing.")] = True,
) -> None:
    """Print a service's Kubernetes resources as YAML."""
    from headrace.worker.commands.manifests import manifests
    from headrace.worker.kubernetes.settings import Settings

    settings = Settings(
        gpu=backend == "tensorrt",
        image=image,
        namespace=namespace,
        cpu=cpu,
        memory=memory,
        port=port,
        env=dict(pair.partition("=")[::2] for pair in env or ()),
        secret_env=secret_env or (),
        secret=secret,
        service_account=service_account,
        include=include or (),
        data_claim=data_claim,
        cache_claim=cache_claim,
        replicas=replicas,
        max_replicas=max_replicas,
        lag=lag,
        partitions=partitions,
        topic_replicas=topic_replicas,
        keda=keda,
        pod_monitor=pod_monitor,
        topics_job=topics_job,
    )
    manifests(file, settings)
