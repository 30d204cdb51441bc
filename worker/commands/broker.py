"""`headrace broker`"""

import signal
import sys

from headrace.worker.process.embedded_broker import embedded_broker


def broker() -> None:
    stops = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    with embedded_broker() as address:
        print(address, flush=True)
        print(
            f"In your other terminals: export KAFKA_BROKERS={address}\n"
            "For local work only: it keeps about 5 MiB a partition, in memory. Ctrl-C stops it.",
            file=sys.stderr,
        )
        signal.sigwait(stops)
