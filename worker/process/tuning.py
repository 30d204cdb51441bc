"""Settings of the whole process, which only a command that owns it may change."""

import gc

import numpy as np

from headrace.producers.kafka.patches import read_sockets_in_bulk


def tune_for_serving() -> None:
    """Call once everything is loaded."""
    # Requests make many short-lived objects and no cycles.
    gc.freeze()
    gc.set_threshold(500_000)
    # glibc keeps free memory in step with the largest block freed so far, up to 32 MiB. Without this one, it would
    # hand each batch's buffers back to the kernel, and fault their pages in again for the next.
    np.empty(31 << 20, np.uint8)
    read_sockets_in_bulk()
