"""The callers' side: send requests and await their results. Loads no model library."""

from headrace.producers.client import Client
from headrace.producers.item import Item
from headrace.producers.sync_client import SyncClient
from headrace.schemas.codecs.native.results import Result
from headrace.schemas.columns import Ragged
from headrace.schemas.errors import (
    BadRequest,
    Expired,
    HeadraceError,
    OpFailed,
    Poison,
    RequestError,
    ServiceError,
    TimedOut,
    TooLarge,
    WrongVariant,
)

__all__ = [
    "BadRequest",
    "Client",
    "Expired",
    "HeadraceError",
    "Item",
    "OpFailed",
    "Poison",
    "Ragged",
    "RequestError",
    "Result",
    "ServiceError",
    "SyncClient",
    "TimedOut",
    "TooLarge",
    "WrongVariant",
]
