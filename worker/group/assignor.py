"""Who gets which partition: only a member that offers to serve its tag."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec
from aiokafka.coordinator.assignors.abstract import AbstractPartitionAssignor
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata

from headrace.worker.process.workloads import Duty

Partition: TypeAlias = tuple[str, int]


class Offer(msgspec.Struct):
    """The partitions of a topic that a member would serve under one tag."""

    topic: str
    tag: str
    partitions: frozenset[int]
    #: If so, it offers all the topic's other partitions instead, however many there come to be.
    others: bool

    @classmethod
    def of(cls, duty: Duty) -> "Offer":
        own, endpoint = duty.variants[0].partitions, duty.endpoint
        return cls(endpoint.topics.requests, duty.tag, own or endpoint.tagged_partitions, not own)

    def covers(self, partition: Partition) -> bool:
        return partition[0] == self.topic and (partition[1] in self.partitions) != self.others


class Member(msgspec.Struct):
    offers: list[Offer]
    owned: frozenset[Partition]


def deal(partitions: Iterable[Partition], members: Mapping[str, Member]) -> dict[Partition, str]:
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


class Assignor(AbstractPartitionAssignor):  # type: ignore[misc]
    name = "headrace-tags"

    def __init__(self, offers: Sequence[Offer], report_unserved: Callable[[list[Partition]], None]) -> None:
        self._member = Member(list(offers), frozenset())
        self._report_unserved = report_unserved

    def metadata(self, topics: Iterable[str]) -> Any:
        return ConsumerProtocolMemberMetadata(0, list(topics), msgspec.msgpack.encode(self._member))

    def assign(self, cluster: Any, members: Mapping[str, Any]) -> dict[str, Any]:
        topics = {topic for member in members.values() for topic in member.subscription}
        partitions = {(topic, number) for topic in topics for number in cluster.partitions_for_topic(topic) or ()}
        owners = deal(
            partitions, {name: msgspec.msgpack.decode(one.user_data, type=Member) for name, one in members.items()}
        )
        unserved = msgspec.msgpack.encode(sorted(partitions - owners.keys()))
        shares: dict[str, defaultdict[str, list[int]]] = {name: defaultdict(list) for name in members}
        for (topic, number), owner in owners.items():
            shares[owner][topic].append(number)
        return {name: ConsumerProtocolMemberAssignment(0, list(own.items()), unserved) for name, own in shares.items()}

    def on_assignment(self, assignment: Any) -> None:
        self._member.owned = frozenset((one.topic, one.partition) for one in assignment.partitions())
        self._report_unserved(msgspec.msgpack.decode(assignment.user_data, type=list[Partition]))
