"""A request's `workflow`: the name of one, or a DAG of nodes that the service declares."""

from typing import Annotated

import msgspec

from headrace.schemas.service.workflow_spec import Refs

MAX_BYTES = 16 << 10
MAX_NODES = 64


class CarriedNode(msgspec.Struct, forbid_unknown_fields=True):
    #: `WORKFLOW.NODE`, or just `NODE`. The default is the name that the request gives it.
    node: str | None = None
    reads: dict[str, Refs] | str | None = None
    mutates: dict[str, str] | str | None = None
    when: str | None = None
    after: list[str] | str = []


class CarriedDag(msgspec.Struct, forbid_unknown_fields=True):
    nodes: Annotated[dict[str, CarriedNode], msgspec.Meta(max_length=MAX_NODES)]
    outputs: Annotated[dict[str, Refs], msgspec.Meta(max_length=MAX_NODES)]
