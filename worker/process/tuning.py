"""Settings of the whole process, which only a command that owns it may change."""

import gc

import aiokafka.conn
import numpy as np


def tune_for_serving() -> None:
    """Call once everything is loaded."""
    # Requests make many short-lived objects and no cycles.
    gc.freeze()
    gc.set_threshold(500_000)
    # glibc keeps free memory in step with the largest block freed so far, up to 32 MiB. Without this one, it would
    # hand each batch's buffers back to the kernel, and fault their pages in again for the next.
    np.empty(31 << 20, np.uint8)
    # Or aiokafka stops and restarts reading its socket for every 128 KiB of a fetch.
    aiokafka.conn.READER_LIMIT = 1 << 24
