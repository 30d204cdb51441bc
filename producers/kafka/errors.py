"""What talking to Kafka can raise, and what each error means."""

import logging

from aiokafka import errors

from headrace.schemas.errors import HeadraceError

#: Any error of the protocol or of a connection.
KafkaError: type[Exception] = errors.KafkaError

_REPEAT_S = 10
_DENIED = {
    errors.TopicAuthorizationFailedError: "the topic",
    errors.GroupAuthorizationFailedError: "the consumer group",
    errors.TransactionalIdAuthorizationFailed: "the transactional id",
    errors.ClusterAuthorizationFailedError: "the cluster",
}


class Unreachable(HeadraceError):
    """No broker answers. Unlike a refusal, that may pass."""


class Refused(HeadraceError):
    """A write failed for good. Its writer is of no more use, as its sequence numbers are now wrong."""


class Interrupted(HeadraceError):
    """What is in flight can't be committed. Joining afresh, from the committed offsets, cures that."""


# What any outage may cause, besides the errors that aiokafka marks as retriable.
_PASSING = (
    *(Interrupted, Unreachable, errors.KafkaTimeoutError, errors.ProducerFenced, errors.InvalidProducerEpoch),
    *(errors.InvalidTxnState, errors.InvalidProducerIdMapping, errors.OutOfOrderSequenceNumber),
)


def is_passing(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, _PASSING) or getattr(error, "retriable", False) or is_passing(error.__cause__)
    )


def denial(error: BaseException | None) -> str | None:
    """What to tell the user, if an ACL caused this error."""
    if error is None:
        return None
    if type(error) not in _DENIED:
        return denial(error.__cause__)
    names = [name for arg in error.args for name in (sorted(arg) if isinstance(arg, set) else [arg])]
    return f"Kafka denied access to {_DENIED[type(error)]} {', '.join(names)}; check this user's ACLs"


def hide_stray_errors() -> None:
    """aiokafka leaves copies of the errors that it raises in futures that nothing awaits, which asyncio would log."""
    logging.getLogger("asyncio").addFilter(lambda one: not (one.exc_info and isinstance(one.exc_info[1], KafkaError)))


def silence_client() -> None:
    """For a command. aiokafka logs each failure that it then raises."""
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    hide_stray_errors()


class Unrepeated(logging.Filter):
    """In an outage aiokafka logs the same few lines many times a second."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("aiokafka"):
            return True
        if is_new := record.created - self._last.get(place := (record.pathname, record.lineno), 0) > _REPEAT_S:
            self._last[place] = record.created
        return is_new
