"""A service's workflows, loaded and ready to run several batches at once."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple, Self

from headrace.pipeline.engines.backends import BackendChoice, Backends
from headrace.pipeline.engines.chain import Chain
from headrace.pipeline.op_metrics import OpMetrics
from headrace.pipeline.planning.carried import AllowedNodes
from headrace.pipeline.planning.plan import Plan, Task, compile_plans
from headrace.pipeline.running.outcome import Callers, Outcome
from headrace.pipeline.running.pool import Pool
from headrace.pipeline.running.result_cache import ResultCache
from headrace.pipeline.versions.loader import Loader
from headrace.pipeline.versions.reloading import Reloader
from headrace.pipeline.versions.resources import Resources
from headrace.pipeline.versions.snapshot import Snapshot
from headrace.schemas.columns import Columns
from headrace.schemas.service.service import Service

_THREADS_ON_CPU = 2
_THREADS_ON_GPU = 4
_EACH_ITS_OWN = Callers()


class PoolSpec(NamedTuple):
    """What one pool runs: whole workflows, and the (workflow, node) pairs that requests may wire."""

    workflows: Sequence[str]
    nodes: Sequence[tuple[str, str]] = ()


class Executor:
    """Ready once constructed: plans are compiled, engines warm and every thread's ops set up.

    Each of `pools` has its own threads, so a slow one holds up no other. With `control_rows`, a node that fails on
    everything raises `RetryLater` instead of failing rows.
    """

    def __init__(
        self,
        service: Service,
        pools: Mapping[str, PoolSpec],
        backend: BackendChoice = "auto",
        control_rows: bool = False,
    ) -> None:
        self._closed, began = False, time.monotonic()
        self._reloading = threading.Lock()
        self.op_metrics = OpMetrics()
        with ExitStack() as stack:
            self.backends = stack.enter_context(Backends(service, backend))
            loader = stack.enter_context(Loader(service, self.backends))
            resources, self._snapshots = Resources(loader), loader.snapshots
            loader.start(lambda: self._load(resources, pools))
            self._cache = service.file.cache and ResultCache(service.file.cache)
            self.pools = {
                name: Pool(name, own, self.threads, control_rows, self.op_metrics) for name, own in self._tasks.items()
            }
            for pool in self.pools.values():
                stack.callback(pool.stop)
                pool.start(resources)
            tasks = [task for own in self._tasks.values() for task in own]
            self._reloader = Reloader(loader, self.plans, tasks, self.pools.values(), self.threads)
            self._stack = stack.pop_all()
        self.started_in_s = time.monotonic() - began

    def _load(self, resources: Resources, pools: Mapping[str, PoolSpec]) -> list[Chain]:
        names = (name for one in pools.values() for name in [*one.workflows, *dict(one.nodes)])
        self.plans = compile_plans(names, resources)
        self.allowed_nodes = {name: AllowedNodes(one.nodes, self.plans, resources) for name, one in pools.items()}
        self._tasks: dict[str, list[Task]] = {
            name: [*(task for own in one.workflows for task in self.plans[own].tasks), *self.allowed_nodes[name].tasks]
            for name, one in pools.items()
        }
        chains = [task.unit for own in self._tasks.values() for task in own if isinstance(task.unit, Chain)]
        on_gpu = any(chain.backend == "tensorrt" for chain in chains)
        #: For each strand of each pool.
        self.threads = resources.service.file.worker.threads or (_THREADS_ON_GPU if on_gpu else _THREADS_ON_CPU)
        resources.snapshots.for_batch().programs |= self.backends.prepare(chains, self.threads)
        return chains

    @classmethod
    def of_workflow(cls, service: Service, workflow: str, backend: BackendChoice = "auto") -> Self:
        """With one pool, named as the workflow is."""
        return cls(service, {workflow: PoolSpec([workflow])}, backend)

    @contextmanager
    def snapshot(self) -> Iterator[Snapshot]:
        """The present versions, which stay loaded until the block ends."""
        with self._snapshots.lock:
            (snapshot := self._snapshots.current).use(1)
        try:
            yield snapshot
        finally:
            snapshot.use(-1)

    def submit(
        self,
        pool: str,
        columns: Columns,
        rows: int,
        plan: Plan | None = None,
        snapshot: Snapshot | None = None,
        callers: Callers = _EACH_ITS_OWN,
    ) -> Future[Outcome]:
        """The default plan is that of the workflow that is named as the pool is."""
        if self._closed:
            raise RuntimeError("the pipeline is closed")
        plan = plan or self.plans[pool]
        with nullcontext(snapshot) if snapshot else self.snapshot() as own:
            run = partial(self.pools[pool].submit, plan, own)
            # Plain data has no version, so it may change at any time.
            if self._cache and all(own.tables[name].info for name in plan.tables):
                return self._cache.through(own.key + plan.key, sorted(plan.outputs), columns, callers, run)
            return run(columns, rows, callers)

    def reload(self) -> None:
        """Take up new versions of models and tables. It returns once the old ones are freed."""
        with self._reloading:
            if self._closed:
                raise RuntimeError("the pipeline is closed")
            self._reloader.reload()

    def running(self) -> list[tuple[str, str, object]]:
        return [(name, *call) for name, pool in self.pools.items() for call in pool.running()]

    def close(self) -> None:
        self._closed = True
        with self._reloading:
            self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
