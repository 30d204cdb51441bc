"""The best versions of models and tables that can be served. A start and a reload find them in the same way."""

import logging
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import Self, TypeAlias

from headrace.pipeline.engines.backends import Backends
from headrace.pipeline.engines.chain import Chain
from headrace.pipeline.engines.engine import EngineError
from headrace.pipeline.engines.onnx_model import OnnxModel
from headrace.pipeline.tables.store import StoreDown
from headrace.pipeline.tables.table import Table
from headrace.pipeline.versions.offers import Offers, number_of
from headrace.pipeline.versions.snapshot import Choice, Group, Snapshot, Snapshots
from headrace.schemas.errors import ServiceError
from headrace.schemas.service.service import Service

log = logging.getLogger(__name__)

_MAX_TRIALS = 12
# Files that are still being copied change within this time.
_SETTLE_S = 0.2

#: Makes the calling thread's snapshot ready to serve, or raises. Returns the chains that it would run.
Prepare: TypeAlias = Callable[[], Iterable[Chain]]
_Offer: TypeAlias = tuple[Group, Choice]
_LeftOut: TypeAlias = frozenset[_Offer]


class _Unproven(ValueError):
    """A version gives NaN or fails on example rows. That counts against it only beside one that doesn't."""


class Loader:
    """Models and tables are opened as they are first needed, into the calling thread's snapshot."""

    def __init__(self, service: Service, backends: Backends) -> None:
        self.service, self.backends, self.snapshots = service, backends, Snapshots()
        #: Frees what the first snapshot has and the second lacks, apart from its models and tables.
        self.on_release: Callable[[Snapshot, Snapshot], None] = lambda gone, kept: None
        self._stack = ExitStack()
        self._offers = Offers(service, self._stack)
        #: What may be served, best first, as it stood when this load began.
        self._choices: dict[Group, list[Choice]] = {}
        #: For good, and for one trial. A version whose files change is another.
        self._refused: set[_Offer] = set()
        self._left_out: _LeftOut = frozenset()
        #: The models that a start may serve although they are in doubt.
        self._doubted: set[str] = set()
        self._unreadable: dict[Group, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            for table in reversed(self.snapshots.current.tables.values()):
                table.reader.close()

    def start(self, prepare: Prepare) -> None:
        """Where the highest versions can't be served, it takes the fewest steps back. Or it raises their error."""
        errors: dict[_LeftOut, Exception] = {}
        snapshot = self._step_back(prepare, errors)
        if not snapshot and any(isinstance(error, _Unproven) for error in errors.values()):
            self._doubted, errors = set(self.service.file.models), {}
            snapshot = self._step_back(prepare, errors)
        if not snapshot:
            raise errors[frozenset()]
        self.snapshots.current = snapshot

    def reload(self, prepare: Prepare) -> None:
        """All that is new goes live in one swap. It returns once the old versions are freed."""
        old = self.snapshots.current
        self._choices = before = {group: self._from_served(group) for group in old.choices}
        if all(self._usable(group)[0] == served for group, served in old.choices.items()):
            return
        time.sleep(_SETTLE_S)
        self._choices = {
            group: [one for one in self._from_served(group) if one in own] for group, own in before.items()
        }
        new = self._all_that_load(prepare)
        changed = {group: choice for group, choice in new.choices.items() if choice != old.choices.get(group, choice)}
        if not changed or any(choice not in self._from_served(group) for group, choice in changed.items()):
            self._release(new, old)
            return
        with self.snapshots.lock:
            self.snapshots.current = new
        old.wait_until_unused()
        self._release(old, new)
        for group, choice in changed.items():
            log.info("serving a new version", extra={"of": _names(group), "version": str(number_of(choice[0]))})

    def reconsider(self) -> None:
        """Something else that the refused versions depend on has changed."""
        self._refused.clear()

    def need(self, section: str, name: str) -> Snapshot:
        """The calling thread's snapshot, with this model or table in it."""
        snapshot, group = self.snapshots.for_batch(), self._offers.group_of(section, name)
        if group not in snapshot.choices:
            subject = _names(group) if group[1:] else f'{section[:-1]} "{name}"'
            with self.service.source.blame((section, name, "source"), subject):
                self._open_best(snapshot, group)
        return snapshot

    def _step_back(self, prepare: Prepare, errors: dict[_LeftOut, Exception]) -> Snapshot | None:
        trials: deque[_LeftOut] = deque([frozenset()])
        while trials and len(errors) < _MAX_TRIALS:
            try:
                snapshot = self._try(snapshot_tried := Snapshot(), prepare, left_out := trials.popleft())
            except (ServiceError, EngineError, _Unproven) as error:
                errors[left_out] = error
                tried = [one for one in snapshot_tried.choices.items() if self._usable(one[0])[-1] != one[1]]
                trials += [own for one in tried if (own := left_out | {one}) not in trials]
                continue
            for offer in left_out:
                self._refuse(offer, errors.get(left_out - {offer}, errors[frozenset()]))
            return snapshot
        return None

    def _all_that_load(self, prepare: Prepare) -> Snapshot:
        """If the best of all don't load together, each group's are tried alone, to find those at fault."""
        served = self.snapshots.current
        while True:
            try:
                return self._try(tried := Snapshot(), prepare, frozenset())
            except Exception as error:
                new = [one for one in tried.choices.items() if one[1] != served.choices.get(one[0], one[1])]
                if not new:
                    raise
                faults = {offer: problem for offer in new if new[1:] and (problem := self._alone(offer, prepare))}
                for offer, problem in (faults or {new[-1]: error}).items():
                    self._refuse(offer, problem)

    def _alone(self, offer: _Offer, prepare: Prepare) -> Exception | None:
        """What goes wrong where only this is new."""
        others = frozenset((group, one) for group, own in self._choices.items() for one in own) - {offer}
        try:
            self._release(self._try(Snapshot(), prepare, others), self.snapshots.current)
        except Exception as error:
            return error
        return None

    def _try(self, snapshot: Snapshot, prepare: Prepare, left_out: _LeftOut) -> Snapshot:
        served, self._left_out = self.snapshots.current, left_out
        try:
            with self.snapshots.pinning(snapshot):
                for group in list(served.choices):
                    self._open_best(snapshot, group)
                chains = prepare() if snapshot.choices != served.choices or not served.choices else ()
            snapshot.doubts = {call.model.name: doubt for chain in chains for call, doubt in chain.doubts()}
            self._left_out = frozenset()
            for name in snapshot.doubts.keys() - served.doubts.keys() - (set() if served.choices else self._doubted):
                if self._usable(self._offers.group_of("models", name))[1:]:
                    raise _Unproven(snapshot.doubts[name])
        except BaseException:
            self._release(snapshot, served)
            raise
        finally:
            self._left_out = frozenset()
        return snapshot

    def _usable(self, group: Group) -> list[Choice]:
        if group not in self._choices:
            self._choices[group] = self._offers.choices(group)
        served, left_out = self.snapshots.current.choices.get(group), self._refused | self._left_out
        return [one for one in self._choices[group] if one == served or (group, one) not in left_out]

    def _from_served(self, group: Group) -> list[Choice]:
        """The choices that are better than the one being served, and then that."""
        served = self.snapshots.current.choices[group]
        try:
            found = [served] if served == (None,) else [one for one in self._offers.choices(group) if one != (None,)]
            numbers = [number_of(one[0]) for one in found]
        except (ValueError, StoreDown) as error:
            self._cannot_read(group, error)
            return [served]
        if found[:1] == [served]:
            self._unreadable.pop(group, None)
        # Only its removal rolls a version back. Files that replace it and don't load change nothing.
        end = numbers.index(number) + 1 if (number := number_of(served[0])) in numbers else None
        return [*(one for one in found[:end] if one != served), served]

    def _open_best(self, snapshot: Snapshot, group: Group) -> None:
        """The first choice that opens. If none does, the first one's error."""
        failures: list[tuple[Choice, Exception]] = []
        for choice in self._usable(group):
            try:
                self._open(snapshot, group, choice)
            except StoreDown as error:
                if group not in self.snapshots.current.choices:
                    raise
                self._cannot_read(group, error)
            except (ValueError, OSError, EngineError) as error:
                failures.append((choice, ValueError(error) if isinstance(error, OSError) else error))
            else:
                for failed, problem in failures:
                    self._refuse((group, failed), problem)
                return
        raise failures[0][1] if failures else ValueError(self._offers.why_none(group))

    def _open(self, snapshot: Snapshot, group: Group, choice: Choice) -> None:
        """All of it, or nothing. What is already being served is shared."""
        served, opened = self.snapshots.current, Snapshot()
        before = served.choices.get(group)
        with ExitStack() as undo:
            for at, ((section, name), version) in enumerate(zip(group, choice, strict=True)):
                is_served = before is not None and before[at] == version
                if section == "tables":
                    opened.tables[name] = served.tables[name] if is_served else self._open_table(name, version, undo)
                elif is_served:
                    opened.files[name], opened.models[name] = served.files[name], served.models[name]
                else:
                    opened.files[name] = file = self._offers.model_file(name, version)
                    read = self.backends.read_plan if file.path.suffix == ".plan" else OnnxModel.from_file
                    opened.models[name] = read(name, self.service.file.models[name], file)
            undo.pop_all()
        # Batches may be reading the snapshot, where an op asks for a model only as it runs.
        snapshot.files, snapshot.models = snapshot.files | opened.files, snapshot.models | opened.models
        snapshot.tables, snapshot.choices = snapshot.tables | opened.tables, snapshot.choices | {group: choice}

    def _open_table(self, name: str, version: Hashable, undo: ExitStack) -> Table:
        table = Table(self._offers.store(name).open(version), self.service.file.tables[name].cache_bytes)
        undo.callback(table.reader.close)
        old, new = (served := self.snapshots.current.tables.get(name)) and served.info, table.info
        if old and new and (old.ids, old.width) != (new.ids, new.width):
            raise ValueError(f"it has {new.ids} ids and {new.width} values a row, not {old.ids} ids and {old.width}")
        return table

    def _release(self, gone: Snapshot, kept: Snapshot) -> None:
        """Free all that only `gone` has."""
        for name, table in reversed(gone.tables.items()):
            if table is not kept.tables.get(name):
                table.reader.close()
        self.on_release(gone, kept)
        for held in (gone.programs, gone.nodes, gone.sessions, gone.tables, gone.models):
            held.clear()
        self.backends.keep_only(kept.programs.values(), kept.models.values())

    def _refuse(self, offer: _Offer, error: Exception) -> None:
        self._refused.add(offer)
        facts = {"of": _names(offer[0]), "version": number_of(offer[1][0]), "because": str(error)}
        log.error("a version does not load, and is left out", extra=facts)

    def _cannot_read(self, group: Group, error: Exception) -> None:
        """It is looked at again next time."""
        if self._unreadable.get(group) != (reason := str(error)):
            self._unreadable[group] = reason
            log.warning("can't look for new versions", extra={"of": _names(group), "because": reason})


def _names(group: Group) -> str:
    return ", ".join(name for _, name in group)
