"""A model in ONNX: a user's file, or the graph of a tensor op."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import onnx
import onnx.parser
from google.protobuf.message import DecodeError

from headrace.pipeline.engines import onnx_graph, rewrites
from headrace.pipeline.engines.model import Model, Port, Run
from headrace.pipeline.engines.sessions import open_reference
from headrace.pipeline.engines.verdict import Feeding, Output
from headrace.pipeline.versions.sources import File
from headrace.schemas.columns import NUMERIC_DTYPES, ColumnType
from headrace.schemas.service.service_file import ModelSpec

_DTYPES: dict[int, str] = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): name for name in NUMERIC_DTYPES}
_DTYPES[onnx.TensorProto.STRING] = "str"
_TEXT_DTYPES = {"float32": "float", "float64": "double"}
_WORD_LISTS = ("cats_strings", "keys_strings", "pool_strings")
_WORDS_FROM_EACH = 16
_LONGEST_STRIDE = 1 << 16
_FP16_NOISE = 5e-3


class OnnxModel(Model):
    def __init__(
        self,
        name: str,
        version: str,
        spec: ModelSpec,
        proto: onnx.ModelProto,
        content: Path | bytes,
        folder: Path | None = None,
        weight_files: Sequence[Path] = (),
    ) -> None:
        self.name, self.version, self.spec, self.max_length = name, version, spec, spec.max_length
        #: The model's file, or a serialised graph.
        self.content = content
        self.folder, self.weight_files = folder, weight_files
        #: In bytes, with its weight files.
        self.size = len(content) if isinstance(content, bytes) else content.stat().st_size
        self.size += sum(one.stat().st_size for one in weight_files)
        graph, nodes = proto.graph, list(onnx_graph.all_nodes(proto.graph))
        self.inputs = {info.name: _input(info) for info in onnx_graph.inputs_of(graph)}
        self.outputs = {info.name: port for info in graph.output if (port := _port(info))}
        self.unreadable = {info.name for info in graph.output} - self.outputs.keys()
        if not self.inputs:
            raise ValueError("the file holds no ONNX graph with inputs")
        if any(node.domain == "ai.onnx.ml" for node in nodes):
            self.needs_cpu = "TensorRT has no ai.onnx.ml operators"
        elif any(port.dtype == "str" for port in (*self.inputs.values(), *self.outputs.values())):
            self.needs_cpu = "TensorRT has no tensors of text"
        if any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer):
            self.noise = _FP16_NOISE
        lists = (attribute.strings for node in nodes for attribute in node.attribute if attribute.name in _WORD_LISTS)
        self.words = [word.decode(errors="replace") for words in lists for word in islice(words, _WORDS_FROM_EACH)]
        strides = (max(attribute.ints) for node in nodes for attribute in node.attribute if attribute.name == "strides")
        self.stride = min(math.prod(strides), _LONGEST_STRIDE)
        tables = {tensor.name for tensor in graph.initializer if len(tensor.dims) > 1}
        bodies = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
        inner = (node for body in bodies for node in onnx_graph.all_nodes(body))
        self.hides_tables = any(node.op_type.startswith("Gather") and node.input[0] in tables for node in inner)
        self._rewritten: dict[bytes, OnnxModel] = {}

    @classmethod
    def from_file(cls, name: str, spec: ModelSpec, file: File) -> Self:
        proto = _read(file.path)
        content = proto.SerializeToString() if rewrites.make_portable(proto.graph) else file.path
        entries = (entry for tensor in proto.graph.initializer for entry in tensor.external_data)
        locations = sorted({entry.value for entry in entries if entry.key == "location"})
        weight_files = [file.sibling(location).path for location in locations]
        return cls(name, file.version, spec, proto, content, file.path.parent, weight_files)

    @classmethod
    def from_text(
        cls, name: str, inputs: Mapping[str, ColumnType], outputs: Mapping[str, ColumnType], body: str
    ) -> Self:
        def declare(types: Mapping[str, ColumnType]) -> str:
            return ", ".join(
                f"{_TEXT_DTYPES.get(kind.dtype, kind.dtype)}"
                f"[{', '.join(['rows', *('length' if size == -1 else str(size) for size in kind.shape)])}] {key}"
                for key, kind in types.items()
            )

        header = '<ir_version: 8, opset_import: ["" : 17]>'
        proto = onnx.parser.parse_model(f"{header} {name} ({declare(inputs)}) => ({declare(outputs)}) {{{body}}}")
        return cls(name, "", ModelSpec(source=""), proto, proto.SerializeToString())

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for part in (self.content, *self.weight_files):
            if isinstance(part, bytes):
                digest.update(part)
                continue
            with part.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def proto(self) -> onnx.ModelProto:
        """A copy to change, without the weights that lie in other files."""
        return onnx.load_from_string(self.content) if isinstance(self.content, bytes) else _read(self.content)

    def open(self) -> Run:
        return open_reference(self.content, self.folder)

    def rewritten(self, feeding: Feeding, outputs: Mapping[str, Output]) -> "OnnxModel":
        if not rewrites.needs_rewriting(feeding, outputs):
            return self
        key = msgspec.json.encode([feeding, outputs])
        # Examining it takes a copy with no outputs rewritten, which is not worth keeping.
        kept = self._rewritten if outputs else {}
        if key not in kept:
            proto = rewrites.put_rows_first(self.proto(), feeding, outputs)
            files = (proto.SerializeToString(), self.folder, self.weight_files)
            kept[key] = OnnxModel(self.name, self.version, self.spec, proto, *files)
        return kept[key]


def _read(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, OSError) as error:
        raise ValueError(f"{path} is not a readable ONNX model: {error}") from None


def _port(info: onnx.ValueInfoProto) -> Port | None:
    tensor = info.type.tensor_type
    if tensor.elem_type not in _DTYPES:
        return None
    shape = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param or None for dim in tensor.shape.dim)
    return Port(_DTYPES[tensor.elem_type], shape)


def _input(info: onnx.ValueInfoProto) -> Port:
    port = _port(info)
    if port is None or not info.type.tensor_type.HasField("shape"):
        raise ValueError(f'its input "{info.name}" is not a tensor of numbers or text with a declared shape')
    return port
