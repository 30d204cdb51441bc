"""The callers' side: send requests and await their results. Loads no model library."""

from headrace.producers.client import Client
from headrace.schemas.errors import HeadraceError, RequestError, ServiceError
from headrace.schemas.results import Result

__all__ = ["Client", "HeadraceError", "RequestError", "Result", "ServiceError"]
