"""`headrace` on the simulated GPU. SIMULATION holds the machine's settings, as JSON."""

import json
import os

from headrace.worker.cli import main
from tests.simulation import simulated_gpu

with simulated_gpu(**json.loads(os.environ.get("SIMULATION", "{}"))):
    try:
        main()
    except SystemExit as exit:
        status = exit.code
raise SystemExit(status)
