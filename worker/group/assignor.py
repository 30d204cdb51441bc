"""Who gets which partition: only a member that offers to serve its tag."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from headrace.producers.kafka.types import Partition
from headrace.worker.process.workloads import Workload


class Offer(msgspec.Struct):
    """The partitions of a topic that a member would serve under one tag."""

    topic: str
    tag: str
    partitions: frozenset[int]
    #: If so, it offers all the topic's other partitions instead, however many there come to be.
    others: bool

    @classmethod
    def of(cls, workload: Workload) -> "Offer":
        own, endpoint = workload.variants[0].partitions, workload.endpoint
        return cls(endpoint.topics.requests, workload.tag, own or endpoint.tagged_partitions, not own)

    def covers(self, partition: Partition) -> bool:
        return partition[0] == self.topic and (partition[1] in self.partitions) != self.others


class Candidate(msgspec.Struct):
    """What a member says as it joins."""

    offers: list[Offer]
    owned: frozenset[Partition]


def deal(partitions: Iterable[Partition], members: Mapping[str, Candidate]) -> dict[Partition, str]:
    """Each tag's partitions go round its members in turn, so neighbours land on different workers.

    Where members offer a partition under different tags, as in a rolling restart, its owner keeps it.
    """
    owners: dict[Partition, str] = {}
    turns: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    load: Counter[str] = Counter()
    for turn, partition in enumerate(sorted(partitions)):
        tags = {name: one.tag for name in sorted(members) for one in members[name].offers if one.covers(partition)}
        if not tags:
            continue
        keepers = [name for name in tags if partition in members[name].owned]
        if keepers and len(set(tags.values())) > 1:
            tags = {keepers[0]: tags[keepers[0]]}
        owner = min(tags, key=lambda name: (turns[partition[0], tags[name]].get(name, -1), load[name]))
        owners[partition], turns[partition[0], tags[owner]][owner] = owner, turn
        load[owner] += 1
    return owners


class TagAssignor:
    name = "headrace-tags"

    def __init__(self, offers: Sequence[Offer], report_unserved: Callable[[list[Partition]], None]) -> None:
        self._own = Candidate(list(offers), frozenset())
        self._report_unserved = report_unserved

    def offer(self) -> bytes:
        return msgspec.msgpack.encode(self._own)

    def assign(self, partitions: set[Partition], offers: Mapping[str, bytes]) -> tuple[dict[Partition, str], bytes]:
        owners = deal(partitions, {name: msgspec.msgpack.decode(one, type=Candidate) for name, one in offers.items()})
        return owners, msgspec.msgpack.encode(sorted(partitions - owners.keys()))

    def on_assignment(self, partitions: set[Partition], note: bytes) -> None:
        self._own.owned = frozenset(partitions)
        self._report_unserved(msgspec.msgpack.decode(note, type=list[Partition]))
