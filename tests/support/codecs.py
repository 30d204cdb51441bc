"""A codec's whole way from requests to results, around a workflow that returns its inputs."""

import numpy as np
import yaml

from headrace.schemas.chunks import decode_in_chunks
from headrace.schemas.codecs.by_name import CODECS
from headrace.schemas.codecs.native.request_decoder import Split
from headrace.schemas.codecs.native.results import Answers
from headrace.schemas.columns import take
from headrace.schemas.requests import Messages
from headrace.schemas.service.service import Service
from headrace.schemas.timings import Timings


class Echo:
    def __init__(self, inputs, endpoint, **sections):
        workflow = {"inputs": inputs, "nodes": {"n": {"op": "o", "reads": "request"}}}
        workflow["outputs"] = dict.fromkeys(inputs, "n.y")
        content = {"name": "s", "workflows": {"w": workflow}, "endpoints": {"e": {"workflow": "w"} | endpoint}}
        service = Service.from_string(yaml.dump(content | sections, sort_keys=False))
        self.codec = CODECS[endpoint["codec"]](service, service.endpoint("e"), service.endpoint("e").variants[0])
        self.decoder, self._names = self.codec.decoder(service.workflow("w"), ["replies"]), list(inputs)

    def __call__(self, values, refused=None, failing_rows=None, chunk=1024):
        given = Messages(values, lambda at: [f"t:0:{one}" for one in at], 0, refused or {})
        try:
            requests = decode_in_chunks(self.decoder.decode, given, chunk)
        except Split as split:
            found = {at: one for own in split.groups for at, one in zip(own, self(take(values, own)), strict=True)}
            return [found[at] for at in range(len(values))]
        rows = np.delete(np.arange(len(requests.owners)), list(failing_rows or ()))
        columns = {name: take(column, rows) for name, column in requests.columns.items()}
        timings = Timings("b-1", "s", "e", "default", "w", "worker", requests.ids, 0, 0, [], [])
        names = [name for name in self._names if name in (requests.outputs or self._names)]
        return self.codec.encoder(names, {"m": "1"}, {}).encode(
            requests, Answers(columns, rows, failing_rows or {}, timings)
        )
