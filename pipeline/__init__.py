"""Workflows: their DAG, ops and engines. No Kafka."""

from headrace.pipeline.op import Batch, Op, register
from headrace.pipeline.pipeline import Pipeline
from headrace.pipeline.versions.resources import Resources
from headrace.schemas.columns import Columns, ColumnType, Ragged
from headrace.schemas.errors import HeadraceError, RequestError, RetryLater, ServiceError

__all__ = [
    "Batch",
    "ColumnType",
    "Columns",
    "HeadraceError",
    "Op",
    "Pipeline",
    "Ragged",
    "RequestError",
    "Resources",
    "RetryLater",
    "ServiceError",
    "register",
]
