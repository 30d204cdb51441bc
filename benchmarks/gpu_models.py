"""MiniLM's and ResNet-50's architectures with random weights, so that a GPU machine needs no network."""

import warnings

import torch
import torchvision
import transformers
import yaml

from tests.support import minilm, models
from tests.support.english import english

TOKEN_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
RESNET_SERVICE = """
name: resnet
models: {resnet: {source: resnet.onnx, precision: fp16}}
workflows:
  classify:
    inputs: {image: {dtype: float32, shape: [3, 224, 224]}}
    nodes: {resnet: {op: infer, reads: request, config: {model: resnet}}}
    outputs: {logits: resnet.logits}
"""


class Encoder(torch.nn.Module):
    def __init__(self, pooled, attention="eager"):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
        config = transformers.BertConfig(**sizes, attn_implementation=attention)
        self.bert, self.pooled = transformers.BertModel(config, add_pooling_layer=False), pooled
        self.eval()

    def forward(self, input_ids, attention_mask, token_type_ids):
        hidden = self.bert.embeddings(input_ids=input_ids, token_type_ids=token_type_ids)
        bias = (1 - attention_mask[:, None, None, :].to(hidden.dtype)) * -10_000
        hidden = self.bert.encoder(hidden, attention_mask=bias).last_hidden_state
        if not self.pooled:
            return hidden
        mask = attention_mask.unsqueeze(-1).to(hidden.dtype)
        return torch.nn.functional.normalize((hidden * mask).sum(1) / mask.sum(1))


def resnet():
    torch.manual_seed(0)
    network = torchvision.models.resnet50()
    # Untrained batch norms let activations grow past fp16. One pass of training mode gives them real statistics.
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
        if isinstance(layer, torchvision.models.resnet.Bottleneck):
            torch.nn.init.constant_(layer.bn3.weight, 0.2)
    with torch.no_grad():
        network(torch.randn(8, 3, 224, 224))
    return network.eval()


def _export(module, examples, path, inputs, output, axes):
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": inputs, "output_names": [output], "dynamic_axes": axes}
        torch.onnx.export(module, examples, path, dynamo=False, opset_version=17, **names)


def write_services(folder):
    """minilm.yaml and resnet.yaml. The TensorRT peer gets pooled.onnx, so it copies back no hidden states."""
    ids = torch.ones(2, 9, dtype=torch.int64)
    examples, axes = (ids, ids.clone(), ids * 0), dict.fromkeys(TOKEN_INPUTS, {0: "rows", 1: "length"})  # noqa: RUF024
    states = {"last_hidden_state": axes["input_ids"]}
    _export(Encoder(False), examples, folder / "minilm.onnx", TOKEN_INPUTS, "last_hidden_state", axes | states)
    _export(Encoder(True), examples, folder / "pooled.onnx", TOKEN_INPUTS, "y", axes | {"y": {0: "rows"}})
    models.train_tokenizer(folder / "tokenizer.json", english(5000), 30_522)
    service = yaml.safe_load(minilm.SERVICE.read_text())
    service["models"]["minilm"]["source"] = "minilm.onnx"
    service["workflows"]["embed"]["nodes"]["tokens"]["config"]["tokenizer"] = "tokenizer.json"
    (folder / "minilm.yaml").write_text(yaml.dump(service))
    axes = {"image": {0: "rows"}, "logits": {0: "rows"}}
    _export(resnet(), (torch.zeros(2, 3, 224, 224),), folder / "resnet.onnx", ["image"], "logits", axes)
    (folder / "resnet.yaml").write_text(RESNET_SERVICE)
