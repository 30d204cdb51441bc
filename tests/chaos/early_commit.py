"""A worker with a planted fault: it counts a run as delivered before running it."""

from headrace.worker.cli import main
from headrace.worker.group.offsets import Offsets

opened, acknowledged = Offsets.open, Offsets.acknowledge
Offsets.open = lambda *run: opened(*run) or acknowledged(*run)
Offsets.acknowledge = lambda *run: None
main()
