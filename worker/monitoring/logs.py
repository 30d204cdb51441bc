"""Logs go to standard error through structlog: as JSON lines, unless that is a terminal."""

import logging
import os
import sys
from collections.abc import Mapping

import structlog

from headrace.producers.kafka.errors import Unrepeated


def configure_logs(level: int = logging.INFO, labels: Mapping[str, object] | None = None) -> None:
    """The pipeline and the libraries log through the standard library, so all of it is rendered in one handler."""
    processors = structlog.processors
    render: list[structlog.typing.Processor] = [processors.format_exc_info, processors.JSONRenderer()]
    if sys.stderr.isatty():
        # structlog's richer tracebacks show local variables, which hold payloads.
        render = [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
    stamp: list[structlog.typing.Processor] = [
        lambda _logger, _method, event: {**event, **(labels or {})},
        structlog.stdlib.add_log_level,
        structlog.stdlib.add_logger_name,
        processors.TimeStamper(fmt="iso"),
    ]
    structlog.configure(
        processors=[*stamp, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    handler = logging.StreamHandler()
    handler.addFilter(Unrepeated())
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[*stamp, structlog.stdlib.ExtraAdder()],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("headrace").setLevel(level)
    # This library's plain-text advice would break the JSON. What goes wrong there arrives as an exception.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
