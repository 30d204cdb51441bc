"""What a variant's requests may ask it to run, each compiled once: its workflow, others, DAGs, and some outputs."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import msgspec

from headrace.pipeline.planning.plan import Plan
from headrace.pipeline.running.executor import Executor
from headrace.pipeline.versions.snapshot import Snapshot
from headrace.schemas.codecs.codec import Codec, Decoder, Encoder
from headrace.schemas.codecs.native.carried import MAX_BYTES, CarriedDag
from headrace.schemas.errors import Failure, ServiceError, suggest
from headrace.schemas.requests import UNDECODABLE, Label, is_json
from headrace.schemas.service.choice import Variant
from headrace.worker.process.workloads import Workload

_KEPT = 256
_BREATH_S = 0.01
_TOO_LARGE = Failure("too_large", f"workflow: at most {MAX_BYTES:,} bytes are allowed")


@dataclass(frozen=True, eq=False)
class Flow:
    #: As timings give it.
    name: str
    plan: Plan
    decoder: Decoder


class _Routed(msgspec.Struct, gc=False):
    workflow: msgspec.Raw = msgspec.Raw()


_ROUTERS = (msgspec.msgpack.Decoder(_Routed).decode, msgspec.json.Decoder(_Routed).decode)


class Flows:
    def __init__(self, workload: Workload, variant: Variant, executor: Executor, codec: Codec) -> None:
        self._codec = codec
        self._variant = variant
        self._reply_topics = workload.reply_topics
        self._allowed_nodes = executor.allowed_nodes[workload.pool(variant)]
        self._named = {name: self._flow(name, executor.plans[name]) for name in variant.workflows}
        self.usual = self._named[variant.workflow]
        self.pruned = lru_cache(_KEPT)(Plan.pruned)
        self._encoders: dict[Plan, Encoder] = {}
        self._encoders_for = b""
        self._as_sent = lru_cache(_KEPT)(self._read)
        self._as_meant = lru_cache(_KEPT)(self._compile)

    async def sort(self, values: Sequence[bytes | None]) -> tuple[dict[Flow, list[int]], dict[int, Failure]]:
        """The places of the requests for each flow, and of those among the usual one's that are to be refused."""
        groups: dict[Flow, list[int]] = {}
        refused, breathe_at = {}, time.monotonic() + _BREATH_S
        for at, value in enumerate(values):
            flow: Flow | Failure = self.usual
            with suppress(*UNDECODABLE):
                if asked := _ROUTERS[json := is_json(value)](value or b"").workflow:
                    flow = _TOO_LARGE if len(asked) > MAX_BYTES else self._as_sent(bytes(asked), json)
            if flow is not self.usual and time.monotonic() > breathe_at:
                # Compiling takes milliseconds, and the group's heartbeats share this loop.
                await asyncio.sleep(0)
                breathe_at = time.monotonic() + _BREATH_S
            if isinstance(flow, Failure):
                refused[at], flow = flow, self.usual
            groups.setdefault(flow, []).append(at)
        return groups, refused

    def by_label(self, labels: Sequence[Label]) -> tuple[dict[Flow, list[int]], dict[int, Failure]]:
        """As `sort`, where a header chooses."""
        chosen = {model: self._codec.workflow_for(model) for model in {model for _, model in labels}}
        groups: dict[Flow, list[int]] = {}
        refused = {}
        for at, (_, model) in enumerate(labels):
            if isinstance(name := chosen[model], Failure):
                refused[at], name = name, self._variant.workflow
            groups.setdefault(self._named[name], []).append(at)
        return groups, refused

    def encoder(self, plan: Plan, snapshot: Snapshot) -> Encoder:
        """It names the snapshot's versions."""
        if snapshot.key != self._encoders_for or len(self._encoders) > _KEPT:
            self._encoders, self._encoders_for = {}, snapshot.key
        if plan not in self._encoders:
            versions = snapshot.model_versions(plan.models), snapshot.table_versions(plan.tables)
            self._encoders[plan] = self._codec.encoder(plan.outputs, *versions)
        return self._encoders[plan]

    def _read(self, asked: bytes, json: bool) -> Flow | Failure:
        try:
            wanted = (msgspec.json.decode if json else msgspec.msgpack.decode)(asked, type=str | CarriedDag | None)
        except UNDECODABLE as error:
            return Failure("bad_request", f"workflow: {error}")
        if wanted is None:
            return self.usual
        if isinstance(wanted, str):
            hint = suggest(wanted[:100], self._named)
            unknown = Failure("bad_request", f'workflow: this endpoint does not allow "{wanted[:100]}"; {hint}')
            return self._named.get(wanted, unknown)
        if not self._variant.nodes:
            return Failure("bad_request", "workflow: this endpoint allows no DAGs, only the names of workflows")
        # Equal DAGs share batches, however they were spelt.
        return self._as_meant(msgspec.msgpack.encode(wanted, order="sorted"))

    def _compile(self, canonical: bytes) -> Flow | Failure:
        dag, inputs = msgspec.msgpack.decode(canonical, type=CarriedDag), self.usual.plan.wiring.spec.inputs
        try:
            return self._flow("(carried)", self._allowed_nodes.compile(dag, inputs))
        except ServiceError as error:
            return Failure("bad_request", str(error))

    def _flow(self, name: str, plan: Plan) -> Flow:
        return Flow(name, plan, self._codec.decoder(plan.wiring.spec, self._reply_topics))
