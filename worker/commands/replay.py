"""`headrace replay`"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from headrace.producers.kafka.cluster import Cluster, open_cluster
from headrace.producers.kafka.reading import read_topic
from headrace.schemas.errors import Code, HeadraceError, ServiceError, suggest
from headrace.schemas.service.endpoints import Endpoint
from headrace.schemas.service.service import Service
from headrace.schemas.service.service_file import read_time
from headrace.worker.commands.calling import run_on_kafka
from headrace.worker.publishing.dead_letters import DeadLetter, replay_marks
from headrace.worker.publishing.replay import Resender, Unsendable, open_resender, read_ledger

_STATES = ("waiting", "replayed", "failed again")


@dataclass
class _Choice:
    facts: Mapping[str, set[str]]
    since_ms: float
    to: str | None
    again: bool

    def takes(self, letter: DeadLetter) -> bool:
        matches = all(letter.facts.get(name) in wanted for name, wanted in self.facts.items())
        return matches and letter.record.timestamp >= self.since_ms


@dataclass
class _Tally:
    causes: defaultdict[tuple[str, ...], Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    examples: dict[tuple[str, ...], str] = field(default_factory=dict)
    unsent: Counter[str] = field(default_factory=Counter)
    resent: int = 0

    def count(self, letter: DeadLetter, state: str) -> None:
        cause = tuple(letter.facts.get(name, "-") for name in ("code", "variant", "op"))
        self.causes[cause][state] += 1
        name = letter.facts.get("id", f"partition {letter.partition}, offset {letter.offset}")[:40]
        self.examples[cause] = f"{name}: {letter.facts['message'][:100]}" if "message" in letter.facts else name

    def table(self) -> list[str]:
        rows: list[tuple[str, ...]] = [("code", "variant", "op", *_STATES, "example")]
        for cause, states in sorted(self.causes.items(), key=lambda pair: -pair[1].total()):
            rows.append((*cause, *(f"{states[state]:,}" for state in _STATES), self.examples[cause]))
        # A request's text must not drive the terminal.
        cells = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def replay(
    file: Path,
    endpoint: str | None,
    send: bool,
    facts: Mapping[str, list[str] | None],
    since: str | None,
    to: str | None,
    again: bool,
) -> None:
    service = Service.from_file(file, for_client=True)
    endpoints = [service.endpoint(endpoint)] if endpoint else list(service.endpoints.values())
    for code in set(facts["code"] or ()) - set(get_args(Code)):
        raise ServiceError(f'no error code "{code}"; {suggest(code, get_args(Code))}')
    for one in endpoints if to else ():
        if not one.variant(str(to)).partitions and len(one.untagged) > 1:
            raise ServiceError(f'"{to}" shares its partitions, where the worker chooses the variant, so --to can\'t')
    choice = _Choice({name: set(wanted) for name, wanted in facts.items() if wanted}, _ms(since), to, again)
    if unsent := run_on_kafka(_replay(service, endpoints, choice, send)):
        raise HeadraceError("; ".join(f"{count:,} not resent: {reason}" for reason, count in unsent.items()))


def _ms(since: str | None) -> float:
    try:
        return read_time(since).timestamp() * 1000 if since else 0
    except ValueError as error:
        raise ServiceError(f"--since: {error}") from None


async def _replay(service: Service, endpoints: list[Endpoint], choice: _Choice, send: bool) -> Counter[str]:
    unsent: Counter[str] = Counter()
    async with open_cluster(service) as cluster:
        for endpoint in endpoints:
            await cluster.require([endpoint.topics.requests, endpoint.topics.dead_letters])
            async with open_resender(service, endpoint, cluster) if send else nullcontext() as resender:
                tally = await _go_through(service, endpoint, cluster, choice, resender)
            print(
                f"endpoint {endpoint.name}",
                *(
                    tally.table()
                    if tally.causes
                    else ["no dead letters match" if choice.facts or choice.since_ms else "no dead letters"]
                ),
                sep="\n  ",
            )
            if send:
                print(f"  resent {tally.resent:,}")
            elif any(states["waiting"] for states in tally.causes.values()):
                print("  add --send to resend those that are waiting")
            unsent += tally.unsent
    return unsent


async def _go_through(
    service: Service, endpoint: Endpoint, cluster: Cluster, choice: _Choice, resender: Resender | None
) -> _Tally:
    replayed, seen, tally = await read_ledger(service, endpoint, cluster), set(), _Tally()
    (topic,) = (await cluster.require([endpoint.topics.dead_letters])).values()
    async for records in read_topic(service, topic):
        prepared: dict[str, Any] = {}
        for letter in filter(None, map(DeadLetter.read, records)):
            # Endpoints may share the topic, and a worker's restart may repeat a letter.
            if letter.facts["topic"] != endpoint.topics.requests or letter.origin in seen or not choice.takes(letter):
                continue
            seen.add(origin := letter.origin)
            state = "failed again" if replay_marks(letter.record.headers) else "waiting"
            state = "replayed" if origin in replayed else state
            try:
                if resender and state != "replayed":
                    original = await resender.original(letter)
                    if choice.again or not replay_marks(original.headers):
                        prepared[origin], state = resender.prepare(letter, original, choice.to), "replayed"
            except Unsendable as reason:
                tally.unsent[str(reason)] += 1
            tally.count(letter, state)
        if resender and prepared:
            await resender.send(list(prepared.values()), list(prepared))
            tally.resent += len(prepared)
    return tally
