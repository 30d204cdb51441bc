"""Fetching schemas from a Confluent Schema Registry. Whatever is wrong with it is no event's fault."""

import asyncio
import base64
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import msgspec

from headrace.producers.kafka.security import read_secret, tls_context
from headrace.schemas.codecs.record.framing import Schemas
from headrace.schemas.errors import RetryLater
from headrace.schemas.service.kafka_spec import TlsSpec
from headrace.schemas.service.service import Service

_AT_ONCE = 16
# Asking again at once might lock the account.
_DENIED, _DENIED_S = "refused the credentials; check schema_registry.username and password", 5
_NO_SUCH_SCHEMA = 40403


class _Reference(msgspec.Struct, frozen=True):
    subject: str
    version: int


class _Schema(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str | None = None
    references: list[_Reference] | None = None


class _Refusal(msgspec.Struct):
    error_code: int


class Registry:
    def __init__(self, service: Service, schemas: Schemas) -> None:
        assert service.file.schema_registry
        self._spec = spec = service.file.schema_registry
        self._schemas = schemas
        self._turn = asyncio.Lock()
        self._denied_until = 0.0
        self._headers = {"Accept": "application/vnd.schemaregistry.v1+json, application/json"}
        with service.source.blame(("schema_registry",), "schema_registry"):
            self._tls = tls_context(spec.tls or TlsSpec(), service.source.folder)
            password = read_secret(spec.password, spec.password_file, service.source.folder)
        if spec.username:
            login = base64.b64encode(f"{spec.username}:{password}".encode())
            self._headers["Authorization"] = f"Basic {login.decode()}"

    async def learn(self, values: Sequence[bytes | None]) -> None:
        """The schemas that these events name, and that are not yet known. Raises `RetryLater`."""
        if self._schemas.missing(values):
            async with self._turn:
                if time.monotonic() < self._denied_until:
                    raise RetryLater(f"the schema registry at {self._spec.url} {_DENIED}")
                await self._fetch(self._schemas.missing(values))

    async def _fetch(self, numbers: list[int]) -> None:
        import aiohttp

        async def keep_fetching() -> None:
            while numbers:
                await self._learn_one(session, numbers.pop())

        connector, timeout = aiohttp.TCPConnector(ssl=self._tls), aiohttp.ClientTimeout(self._spec.timeout_ms / 1000)
        try:
            async with (
                aiohttp.ClientSession(connector=connector, timeout=timeout, headers=self._headers) as session,
                asyncio.TaskGroup() as tasks,
            ):
                for _ in range(min(len(numbers), _AT_ONCE)):
                    tasks.create_task(keep_fetching())
        except* (RetryLater, aiohttp.ClientError, TimeoutError, msgspec.DecodeError, UnicodeError) as errors:
            error = errors.exceptions[0]
            reason = str(error) if isinstance(error, RetryLater) else f"gave no usable answer ({type(error).__name__})"
            raise RetryLater(f"the schema registry at {self._spec.url} {reason}") from None

    async def _learn_one(self, session: Any, number: int) -> None:
        if (found := await self._get(session, f"schemas/ids/{number}")) is None:
            self._schemas.refuse(number, "the registry has none with this id")
        else:
            texts = await self._with_references(session, found, set())
            self._schemas.learn(number, found.schema_type or "AVRO", texts)

    async def _with_references(self, session: Any, schema: _Schema, seen: set[_Reference]) -> list[str]:
        texts = []
        for one in schema.references or () if schema.schema_type in (None, "AVRO") else ():
            if one not in seen:
                seen.add(one)
                path = f"subjects/{quote(one.subject, safe='')}/versions/{one.version}?deleted=true"
                if (found := await self._get(session, path)) is None:
                    raise RetryLater(f"lacks version {one.version} of {one.subject}")
                texts += await self._with_references(session, found, seen)
        return [*texts, schema.schema]

    async def _get(self, session: Any, path: str) -> _Schema | None:
        """None only where the registry itself says that there is no such schema. A proxy's 404 is an outage."""
        async with session.get(f"{self._spec.url}/{path}") as response:
            body = await response.read()
        if response.status == 200:
            return msgspec.json.decode(body, type=_Schema)
        if response.status in (401, 403):
            self._denied_until = time.monotonic() + _DENIED_S
            raise RetryLater(_DENIED)
        try:
            if response.status == 404 and msgspec.json.decode(body, type=_Refusal).error_code == _NO_SUCH_SCHEMA:
                return None
        except msgspec.DecodeError:
            pass
        raise RetryLater(f"answered {response.status}")
