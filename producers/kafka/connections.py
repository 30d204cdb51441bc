"""Kafka clients with the settings that lose nothing, and mended where aiokafka would stall for good."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.client import ConnectionGroup
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.protocol.metadata import MetadataRequest

from headrace.producers.kafka.security import NoToken, security_settings
from headrace.schemas.errors import HeadraceError
from headrace.schemas.service import Service

T = TypeVar("T")

#: Kafka's own default for `max.message.bytes`.
DEFAULT_MESSAGE_BYTES = 1_048_588
_CLOSE_TIMEOUT_S = 3
_PROBE_TIMEOUT_MS = 4000
_DENIED = {
    errors.TopicAuthorizationFailedError: "the topic",
    errors.GroupAuthorizationFailedError: "the consumer group",
    errors.TransactionalIdAuthorizationFailed: "the transactional id",
    errors.ClusterAuthorizationFailedError: "the cluster",
}


class Unreachable(HeadraceError):
    """No broker answers. Unlike a refusal, that may pass."""


@dataclass(frozen=True)
class Topic:
    name: str
    partitions: int
    max_message_bytes: int


def denial(error: BaseException | None) -> str | None:
    """What to tell the user, if an ACL caused this error."""
    if error is None:
        return None
    if type(error) not in _DENIED:
        return denial(error.__cause__)
    names = [name for arg in error.args for name in (sorted(arg) if isinstance(arg, set) else [arg])]
    return f"Kafka denied access to {_DENIED[type(error)]} {', '.join(names)}; check this user's ACLs"


@contextmanager
def with_real_cause(producer: Any) -> Iterator[None]:
    """Once a transaction has failed, aiokafka complains only of the state that it is in."""
    try:
        yield
    except (errors.IllegalOperation, AssertionError):
        ended = producer._txn_manager._transaction_waiter
        raise (ended and ended.done() and ended.exception()) or errors.InvalidTxnState() from None


def is_not_stray(record: logging.LogRecord) -> bool:
    """For asyncio's log. aiokafka leaves copies of the errors that it raises in futures that nothing awaits."""
    return not (record.exc_info and isinstance(record.exc_info[1], errors.KafkaError))


def _settings(service: Service) -> dict[str, Any]:
    address = {"bootstrap_servers": list(service.file.kafka.brokers), "client_id": f"headrace-{service.name}"}
    return address | security_settings(service)


@asynccontextmanager
async def open_admin(service: Service, timeout_ms: int) -> AsyncIterator[Any]:
    admin = AIOKafkaAdminClient(**_settings(service), request_timeout_ms=timeout_ms)
    try:
        with suppress(errors.KafkaConnectionError):
            await admin.start()
        if not admin._client.cluster.brokers():
            raise await _diagnose(service)
        yield admin
    finally:
        await admin.close()


@asynccontextmanager
async def open_consumer(
    service: Service, before_start: Callable[[Any], None] = lambda _: None, **options: Any
) -> AsyncIterator[Any]:
    consumer = AIOKafkaConsumer(
        **_settings(service) | {"auto_offset_reset": "earliest"} | options,
        enable_auto_commit=False,
        isolation_level="read_committed",
        # An idle fetch holds up, for this long, any partition that becomes fetchable meanwhile.
        fetch_max_wait_ms=100,
        fetch_max_bytes=16 << 20,
        # How soon it learns of partitions that were added.
        metadata_max_age_ms=5000,
    )
    before_start(consumer)
    try:
        async with _running(service, consumer, consumer._client):
            yield consumer
    finally:
        if consumer._fetcher:
            consumer._fetcher._fetch_task.cancel()


@asynccontextmanager
async def open_producer(service: Service, topics: Iterable[Topic], **options: Any) -> AsyncIterator[Any]:
    limits = [topic.max_message_bytes for topic in topics]
    producer = AIOKafkaProducer(
        **_settings(service) | options,
        enable_idempotence=True,
        max_batch_size=min(DEFAULT_MESSAGE_BYTES, *limits),
        max_request_size=max(limits),
    )
    numbers = producer._txn_manager._sequence_numbers

    def advance(partition: Any, count: int) -> None:
        """Kafka expects 0 after the largest int32. aiokafka would go negative, and be refused."""
        numbers[partition] = (numbers[partition] + count) % (1 << 31)

    producer._txn_manager.increment_sequence_number = advance
    try:
        async with _running(service, producer, producer.client):
            yield producer
    finally:
        if producer._sender.sender_task:
            producer._sender.sender_task.cancel()


@asynccontextmanager
async def _running(service: Service, owner: Any, client: Any) -> AsyncIterator[None]:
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

    async def closed(*_: object, **__: object) -> None:
        raise asyncio.CancelledError

    client._metadata_update = update_or_bootstrap
    try:
        await owner.start()
        yield
    finally:
        # With the broker away, `stop` would wait for ever. What it leaves running ends at its next request.
        try:
            await _briefly(owner.stop())
        finally:
            client._get_conn = closed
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
