"""Connections to the brokers, mended where aiokafka would stall for good."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.client import ConnectionGroup
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.protocol.metadata import MetadataRequest

from headrace.producers.kafka.errors import Unreachable
from headrace.producers.kafka.patches import notice_closed_sockets, patch, refuse_new_connections
from headrace.producers.kafka.security import NoToken, security_settings
from headrace.schemas.errors import HeadraceError
from headrace.schemas.service.service import Service

T = TypeVar("T")

_CLOSE_TIMEOUT_S = 3
_PROBE_TIMEOUT_MS = 4000
# Azure's load balancers drop a connection that is idle for 240 s, and tell neither end.
_IDLE_MS = 180_000


def settings_of(service: Service) -> dict[str, Any]:
    address = {"bootstrap_servers": list(service.file.kafka.brokers), "client_id": f"headrace-{service.name}"}
    return address | {"connections_max_idle_ms": _IDLE_MS, "metadata_max_age_ms": _IDLE_MS} | security_settings(service)


@asynccontextmanager
async def open_admin(service: Service, timeout_ms: int) -> AsyncIterator[Any]:
    admin = AIOKafkaAdminClient(**settings_of(service), request_timeout_ms=timeout_ms)
    try:
        with suppress(errors.KafkaConnectionError):
            await admin.start()
        if not admin._client.cluster.brokers():
            raise await _diagnose(service)
        yield admin
    finally:
        await admin.close()


@asynccontextmanager
async def running(service: Service, owner: Any, client: Any) -> AsyncIterator[None]:
    """`owner` is a consumer or a producer, and `client` its connections."""
    update = client._metadata_update

    async def update_or_bootstrap(*arguments: Any) -> Any:
        """aiokafka asks only the brokers that it last heard of, and they may all be gone for good."""
        if await update(*arguments):
            return True
        for host, port, _ in client.hosts:
            with suppress(OSError, errors.KafkaError, HeadraceError):
                connection = await _connect(service, host, port)
                if older := client._conns.get(key := ("bootstrap", ConnectionGroup.DEFAULT)):
                    older.close()
                client._conns[key] = connection
                return await update(*arguments)
        # Some of its callers ask again with no pause.
        await asyncio.sleep(0.1)
        return False

    patch(client, "_metadata_update", update_or_bootstrap)
    notice_closed_sockets()
    try:
        await owner.start()
        yield
    finally:
        # With the broker away, `stop` would wait for ever.
        try:
            await _briefly(owner.stop())
        finally:
            refuse_new_connections(client)
            await _briefly(client.close())


async def _briefly(closing: Coroutine[Any, Any, None]) -> None:
    task = unattended(closing)
    try:
        await asyncio.wait([task], timeout=_CLOSE_TIMEOUT_S)
    finally:
        task.cancel()


def unattended(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task whose failure is not logged if nothing awaits it."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


async def _connect(service: Service, host: str, port: int) -> Any:
    return await create_conn(host, port, request_timeout_ms=_PROBE_TIMEOUT_MS, **security_settings(service))


async def _diagnose(service: Service) -> HeadraceError:
    """aiokafka reports every failure to connect alike, so try again and look."""
    kafka, file = service.file.kafka, service.source.name

    async def probe(host: str, port: int) -> HeadraceError | None:
        place, connection = f"Kafka at {host}:{port}", None
        try:
            connection = await _connect(service, host, port)
            # aiokafka overlooks a refused token, and the broker then answers with nothing.
            if not (await connection.send(MetadataRequest([]))).brokers:
                raise errors.KafkaError
        except NoToken as error:
            return Unreachable(f"{error.args[0]}; check kafka.sasl in {file}")
        except errors.SaslAuthenticationFailed:
            return HeadraceError(f"{place} refused the credentials; check kafka.sasl in {file}")
        except (errors.UnsupportedSaslMechanismError, errors.IllegalSaslStateError):
            return HeadraceError(f"{place} does not offer this SASL mechanism; check kafka.sasl in {file}")
        except ssl.SSLCertVerificationError as error:
            return HeadraceError(f"can't trust {place}: {error.verify_message}; check kafka.tls.ca_file in {file}")
        except (ssl.SSLError, ConnectionResetError, errors.KafkaError):
            if connection:
                hint = "it refused the token" if kafka.sasl else "it may need kafka.sasl"
            elif kafka.tls_in_use:
                hint = "it may need a client certificate that it trusts, or kafka.tls: false"
            else:
                hint = "it may need kafka.tls"
            # A broker that is shutting down hangs up too.
            return Unreachable(f"{place} hung up; {hint} in {file}")
        except OSError:
            pass
        finally:
            if connection:
                connection.close()
        return None

    found = await asyncio.gather(*(probe(host, port) for host, port, _ in collect_hosts(list(kafka.brokers))))
    return next(filter(None, found), None) or Unreachable(
        f"can't reach Kafka at {', '.join(kafka.brokers)}; check kafka.brokers in {file}, "
        "or start a broker for local work with: headrace broker"
    )
