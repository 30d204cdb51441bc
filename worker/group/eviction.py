"""Removing a crashed predecessor from its group.

A join pauses every member until all have rejoined, and a dead one is waited for until its session times out.
So a canary that crashes and restarts would stall the stable variant for that long each time.
"""

import os
import re
import socket
from contextlib import suppress
from typing import Any

import structlog
from aiokafka.errors import KafkaError
from aiokafka.protocol.group import LeaveGroupRequest

log = structlog.get_logger(__name__)


def worker_name() -> str:
    """In timings, and as the worker's Kafka client id."""
    return f"{socket.gethostname()}-{os.getpid()}"


async def evict_dead_members(admin: Any, group: str) -> int:
    """Those that ran on this host as a process that is gone. Call it before joining. Returns how many are left."""
    left = 0
    with suppress(KafkaError):
        coordinator = await admin.find_coordinator(group)
        (response,) = await admin.describe_consumer_groups([group], coordinator)
        for member, client, *_ in response.groups[0][5]:
            if (found := re.fullmatch(rf"{re.escape(socket.gethostname())}-(\d+)", client)) and _is_gone(int(found[1])):
                log.info("removing a dead worker from the group", worker=client)
                # The admin client has no public call for this.
                await admin._send_request(LeaveGroupRequest(group, member), coordinator)
            else:
                left += 1
    return left


def _is_gone(process: int) -> bool:
    """A restarted container gets the same process id again."""
    try:
        os.kill(process, 0)
    except PermissionError:
        return False
    except ProcessLookupError:
        return True
    return process == os.getpid()
