"""`fetch`: an object over HTTP(S), from under the operator's prefixes only."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated
from urllib.parse import unquote

from pydantic import Field, SecretStr
from yarl import URL

from headrace.pipeline.op import Batch, Op, Types, register, require_type
from headrace.pipeline.running.control_rows import NoControlRow
from headrace.pipeline.versions.resources import Resources
from headrace.schemas.columns import Columns, ColumnType
from headrace.schemas.errors import Code, RetryLater
from headrace.schemas.service.section import Count, Names

if TYPE_CHECKING:
    from aiohttp import ClientResponse

_MAX_REDIRECTS = 5
_MAX_URL_CHARACTERS = 8192
_MAX_REMEMBERED = 100_000
# What some server might read as a step up or aside, however many times it decodes a path.
_ESCAPES = re.compile(r"(^|/)\.\.(/|;|\s|$)|\\|[\x00-\x1f]")


@dataclass(frozen=True)
class FetchConfig:
    allow: Annotated[Names, Field(min_length=1)]
    max_bytes: Count = 16 << 20
    #: For each object.
    timeout_ms: Count = 10_000
    concurrency: Count = 32
    #: How long one object may keep giving server errors, while others are served, before its row fails.
    patience_ms: Count = 60_000
    headers: dict[str, SecretStr] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for prefix in map(URL, self.allow):
            if (
                prefix.scheme not in ("http", "https")
                or not prefix.host
                or prefix.user
                or prefix.query_string
                or "*" in prefix.path
            ):
                raise ValueError("allow takes prefixes such as https://HOST/PATH/, with no user, query or wildcard")


class _Refused(Exception):
    """The row's own fault. No message holds its address, which may be signed."""

    def __init__(self, code: Code, message: str) -> None:
        self.code, self.message = code, message


class _Doubtful(_Refused):
    """The row's fault only if its server still serves others."""


class _ServerError(_Doubtful):
    """And only once it has lasted."""


@register("fetch")
class Fetch(Op[FetchConfig]):
    inputs = ("url",)
    timeout_ms = 50_000

    def output_types(self, inputs: Types, resources: Resources) -> Types:
        require_type(inputs, "url", "str")
        return {"y": ColumnType("bytes")}

    async def setup(self, resources: Resources) -> None:
        import aiohttp

        self._prefixes = list(map(URL, self.config.allow))
        self._session = aiohttp.ClientSession(
            cookie_jar=aiohttp.DummyCookieJar(),
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            headers={"Accept-Encoding": "identity"},
        )
        self._last_served: dict[URL, URL] = self.common.setdefault("last served", {})
        self._failing_since: dict[str, float] = self.common.setdefault("failing since", {})

    async def teardown(self) -> None:
        await self._session.close()

    async def process(self, batch: Batch) -> Columns:
        found: dict[str, bytes | _Refused] = dict.fromkeys(batch["url"], b"")
        waiting = iter(list(found))

        probes: dict[URL, asyncio.Task[bool]] = {}

        def is_serving(prefix: URL) -> Awaitable[bool]:
            return probes.get(prefix) or probes.setdefault(prefix, tasks.create_task(self._is_serving(prefix)))

        async def work() -> None:
            for address in waiting:
                try:
                    found[address] = await self._fetch(address, is_serving)
                except _Refused as problem:
                    found[address] = problem.with_traceback(None)

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(min(self.config.concurrency, len(found))):
                    tasks.create_task(work())
        except* RetryLater as outages:
            raise outages.exceptions[0] from None
        self._be_patient({address: one for address, one in found.items() if isinstance(one, _ServerError)})
        for row, address in enumerate(batch["url"]):
            if isinstance(problem := found[address], _Refused):
                batch.fail(row, problem.code, problem.message)
        return {"y": [content if isinstance(content := found[address], bytes) else b"" for address in batch["url"]]}

    async def _fetch(self, address: str, is_serving: Callable[[URL], Awaitable[bool]]) -> bytes:
        url, prefix = self._allowed(address)
        try:
            content = await self._get(url)
        except _Doubtful as problem:
            if not await is_serving(prefix):
                raise NoControlRow(f"{prefix}: {problem.message}") from None
            raise
        # A signed address runs out, and would then look like an outage.
        if not url.query_string:
            self._last_served[prefix] = url
        self._failing_since.pop(address, None)
        return content

    async def _is_serving(self, prefix: URL) -> bool:
        try:
            await self._get(self._last_served.get(prefix, prefix))
        except _Doubtful as problem:
            # Many stores deny the prefix itself.
            return prefix not in self._last_served and problem.code == "bad_request"
        except _Refused:
            pass
        return True

    def _be_patient(self, errors: Mapping[str, _ServerError]) -> None:
        if len(self._failing_since) > _MAX_REMEMBERED:
            self._failing_since.clear()
        now = time.monotonic()
        began = {address: self._failing_since.setdefault(address, now) for address in errors}
        if began and now - began[latest := max(began, key=began.__getitem__)] < self.config.patience_ms / 1000:
            raise RetryLater(f"{self._allowed(latest)[1]}: {errors[latest].message}")

    def _allowed(self, address: str | URL) -> tuple[URL, URL]:
        """The address as it will be asked for, and the prefix that it lies under."""
        try:
            url = URL(address if len(str(address)) <= _MAX_URL_CHARACTERS else "")
            origin, path = (url.scheme, url.raw_host, url.port), unquote(unquote(url.path))
        except ValueError:
            raise _Refused("bad_request", "not a valid URL") from None
        for prefix in self._prefixes if not (url.raw_user or url.raw_password or _ESCAPES.search(path)) else ():
            inside = f"{url.raw_path}/".startswith(f"{prefix.raw_path.rstrip('/')}/")
            if inside and origin == (prefix.scheme, prefix.raw_host, prefix.port):
                return url, prefix
        raise _Refused("bad_request", "the URL, or one that it redirects to, is not under an allowed prefix")

    async def _get(self, url: URL) -> bytes:
        import aiohttp

        origin, secrets = url.origin(), {name: value.get_secret_value() for name, value in self.config.headers.items()}
        try:
            async with asyncio.timeout(self.config.timeout_ms / 1000):
                for _ in range(_MAX_REDIRECTS + 1):
                    headers = secrets if url.origin() == origin else {}
                    async with self._session.get(url, headers=headers, allow_redirects=False) as response:
                        if response.status not in (301, 302, 303, 307, 308):
                            return await self._read(response)
                        url, _prefix = self._allowed(url.join(URL(response.headers["Location"])))
        except TimeoutError:
            raise _Doubtful("timeout", f"no whole answer within {self.config.timeout_ms:,} ms") from None
        except aiohttp.ClientError as error:
            raise _ServerError("op_failed", f"the connection failed ({type(error).__name__})") from None
        except (KeyError, ValueError):
            raise _Refused("bad_request", "the server's redirect is not valid") from None
        raise _Refused("bad_request", f"more than {_MAX_REDIRECTS} redirects")

    async def _read(self, response: "ClientResponse") -> bytes:
        if (status := response.status) >= 500 or status in (408, 429):
            raise _ServerError("op_failed", f"the server answered {status}")
        if status != 200:
            # A denial may be for a missing object, or for credentials that have run out.
            raise (_Doubtful if status in (401, 403) else _Refused)("bad_request", f"the server answered {status}")
        content, limit = bytearray(), self.config.max_bytes
        while max(len(content), response.content_length or 0) <= limit:
            if not (chunk := await response.content.readany()):
                return bytes(content)
            content += chunk
        raise _Refused("too_large", f"the object is larger than max_bytes, {limit:,}")
