"""The running plans, made ready for new versions of their models, tables and files while the old ones serve."""

import ctypes
import gc
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from headrace.pipeline.engines.chain import Chain
from headrace.pipeline.op import Types
from headrace.pipeline.planning.nodes import Node
from headrace.pipeline.planning.plan import Plan, Task
from headrace.pipeline.planning.wiring import FromFile, Wiring
from headrace.pipeline.running.pool import Pool
from headrace.pipeline.versions.loader import Loader
from headrace.pipeline.versions.resources import Resources
from headrace.pipeline.versions.snapshot import Snapshot
from headrace.schemas.columns import ColumnType


class Reloader:
    """Each workflow is wired afresh, and must come out with the edges and types that its plan has."""

    def __init__(
        self, loader: Loader, plans: Mapping[str, Plan], tasks: Sequence[Task], pools: Iterable[Pool], threads: int
    ) -> None:
        """`tasks` has each once for each pool that runs it."""
        self._loader, self._resources = loader, Resources(loader)
        self._plans, self._tasks, self._pools, self._threads = plans, tasks, list(pools), threads
        #: Each node of the plans, as it is bound to the versions being served, and to those being tried.
        self._served = self._tried = {node: node for plan in plans.values() for node in plan.nodes}
        self._stamps: list[Hashable] = []
        loader.on_release = self._close

    def reload(self) -> None:
        before = self._loader.snapshots.current
        paths = (source for node in self._served.values() for source in list(node.uses.files) if node.op.is_built_in())
        if (stamps := list(map(self._resources.stamp, paths))) != self._stamps and self._stamps:
            self._loader.reconsider()
        self._stamps = stamps
        try:
            self._loader.reload(self._prepare)
        finally:
            is_swapped, has_tried = self._loader.snapshots.current is not before, self._tried is not self._served
            self._served = self._tried = self._tried if is_swapped else self._served
            if has_tried:
                gc.collect()
                with suppress(AttributeError):
                    # glibc would keep the freed weights' pages for itself.
                    ctypes.CDLL(None).malloc_trim(0)

    def _prepare(self) -> list[Chain]:
        backends, old, new = self._loader.backends, self._loader.snapshots.current, self._loader.snapshots.for_batch()
        for name in old.sessions:
            model, served = new.models[name], old.models[name]
            if model.inputs != served.inputs or not model.outputs.keys() >= served.outputs.keys():
                raise ValueError("its inputs or outputs differ from those of the version being served")
            new.sessions[name] = backends.cpu.session(model)
        self._tried = {}
        for name, plan in self._plans.items():
            self._tried |= self._rewired(name, plan)
        new.programs, new.nodes = dict(old.programs), dict(old.nodes)
        chains: dict[Chain, Chain] = {}
        for task in self._tasks:
            pairs = [(self._served[one.node], self._tried[one.node]) for one in task.vertices if one.node]
            if isinstance(task.unit, Chain) and any(before is not after for before, after in pairs):
                chains[task.unit] = self._rebuilt(task.unit, [after for _, after in pairs])
            elif isinstance(task.unit, Node) and pairs[0][0].uses is not pairs[0][1].uses:
                new.nodes[task.unit] = replace(pairs[0][1], reads=task.unit.reads)
        rebuilt = [chains[task.unit] for task in self._tasks if isinstance(task.unit, Chain) and task.unit in chains]
        programs = backends.prepare(rebuilt, self._threads)
        new.programs |= {chain: programs[own] for chain, own in chains.items()}
        for pool in self._pools:
            pool.open_versions(new, old)
        return [program.chain for program in new.programs.values()]

    def _rewired(self, name: str, plan: Plan) -> dict[Node, Node]:
        served = {node.name: self._served[node] for node in plan.nodes}
        binder = _Rebinder(
            {node.op_name: node.op for node in plan.nodes}, self._resources, served, plan.wiring.dag.ancestors
        )
        wiring = Wiring(plan.wiring.spec, self._resources.service.source, ("workflows", name), binder)
        bound = {node.name: node for node in wiring.nodes}
        for node in plan.nodes:
            if dict(bound[node.name].reads) != dict(node.reads):
                raise ValueError(f"it takes {', '.join(bound[node.name].reads)}, not {', '.join(node.reads)}")
        read = (ref for vertex in plan.wiring.vertices.values() for ref in (*vertex.reads.values(), vertex.when))
        for ref in filter(None, (*read, *plan.outputs.values())):
            if _form(after := wiring.type_at(ref)) != _form(before := plan.wiring.type_at(ref)):
                raise ValueError(f"{ref} would be {after}, not {before}")
        return {node: bound[node.name] for node in plan.nodes}

    def _rebuilt(self, chain: Chain, nodes: Sequence[Node]) -> Chain:
        rebuilt = replace(chain, calls=[])
        for before, node in zip(chain.calls, nodes, strict=True):
            assert node.call
            call = replace(node.call, reads=before.reads)
            if call.model.version and self._loader.backends.place(call.model) != chain.backend:
                raise ValueError("it needs another backend than the version being served")
            if not rebuilt.admits(call):
                raise ValueError(f'node "{call.node}" could no longer run in one piece with the nodes before it')
            rebuilt.calls.append(call)
        rebuilt.outputs = [ref for ref in chain.outputs if ref in rebuilt.types]
        rebuilt.require_right_in_half()
        return rebuilt

    def _close(self, gone: Snapshot, kept: Snapshot) -> None:
        for pool in self._pools:
            pool.close_versions(gone, kept)


@dataclass
class _Rebinder(FromFile):
    """A node that nothing has changed for is left as it is. One keeps its `uses` while its instances can stay."""

    served: Mapping[str, Node]
    ancestors: Mapping[str, Collection[str]]

    def bind(self, node: Node, inputs: Types) -> Node:
        before = self.served[node.name]
        kin = (
            other
            for name, other in self.served.items()
            if name in self.ancestors[node.name] or node.name in self.ancestors[name]
        )
        # A plain path's file goes with the models on its node's branch. A user's op reads its own files only once.
        rereads = node.op.is_built_in() and any(map(self._has_new_model, kin))
        files = {source: stamp for source, stamp in before.uses.files.items() if rereads or "://" in source}
        if any(self.resources.stamp(source) not in (stamp, None) for source, stamp in files.items()):
            return super().bind(node, inputs)
        if inputs == before.inputs and not self._has_new_model(before):
            return before
        return replace(super().bind(node, inputs), uses=before.uses, common=before.common)

    def _has_new_model(self, node: Node) -> bool:
        new, old = self.resources.snapshots.for_batch().models, self.resources.snapshots.current.models
        names = [node.call.model.name] if node.call and node.call.model.version else node.uses.models
        return any(new.get(name) is not old.get(name) for name in names)


def _form(kind: ColumnType | None) -> object:
    return kind and (kind.dtype, kind.shape)
