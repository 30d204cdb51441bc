"""A large batch, decoded a chunk at a time, so that what parsing makes is used and freed while in the CPU's cache."""

from collections.abc import Callable
from contextlib import suppress

from headrace.schemas.codecs.native.request_decoder import Split
from headrace.schemas.columns import concatenate
from headrace.schemas.requests import Messages, Requests

_CHUNK = 1024


def decode_in_chunks(decode: Callable[[Messages], Requests], given: Messages, size: int = _CHUNK) -> Requests:
    """Gives what `decode(given)` does."""
    if len(given.values) <= size:
        return decode(given)
    whole, owners, columns = Requests([], []), [], []
    # Whether requests with `rows` or `outputs` can run together shows only in the whole batch.
    with suppress(Split):
        for start in range(0, len(given.values), size):
            part = decode(given.take(range(start, min(start + size, len(given.values)))))
            if any(one.rows or one.outputs is not None for one in part.shaped.values()):
                break
            whole.ids += part.ids
            whole.json += part.json
            whole.echoes += part.echoes
            whole.failures |= {start + at: failure for at, failure in part.failures.items()}
            whole.shaped |= {start + at: request for at, request in part.shaped.items()}
            whole.reply_to |= {start + at: topic for at, topic in part.reply_to.items()}
            whole.skipped += [start + at for at in part.skipped]
            whole.tombstones += [start + at for at in part.tombstones]
            if len(part.owners):
                owners.append(part.owners + start)
                columns.append(part.columns)
        else:
            if owners:
                whole.owners = concatenate(owners)
                whole.columns = {name: concatenate([own[name] for own in columns]) for name in columns[0]}
            return whole
    return decode(given)
