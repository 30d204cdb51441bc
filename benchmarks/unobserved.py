"""`headrace` with its metrics cut out, which no setting does, to measure what they cost."""

from headrace.worker.cli import main
from headrace.worker.monitoring.metrics import Metrics

if __name__ == "__main__":
    Metrics.ran = Metrics.delivered = lambda *_: None
    main()
