"""`headrace init`"""

import shlex
from importlib.resources import files
from pathlib import Path

from headrace.schemas.errors import ServiceError


def init(folder: Path) -> None:
    templates = [one for one in files("headrace.worker").joinpath("data/init").iterdir() if one.is_file()]
    if taken := [template.name for template in templates if (folder / template.name).exists()]:
        raise ServiceError(f"{folder} already holds {', '.join(sorted(taken))}; choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for template in templates:
            (folder / template.name).write_bytes(template.read_bytes())
    except OSError as error:
        raise ServiceError(f"can't write to {folder}: {error.strerror}") from None
    print(
        f"Wrote {', '.join(sorted(template.name for template in templates))}. In {shlex.quote(str(folder))}, run:\n\n"
        "  headrace check service.yaml\n"
        "  headrace broker                 # leave it running; it prints its address\n"
        "  export KAFKA_BROKERS=ADDRESS    # in each other terminal\n"
        "  headrace run service.yaml       # leave it running\n"
        "  python call.py"
    )
