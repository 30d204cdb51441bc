"""Tiny random models of real architectures: a row's answer in a batch is its answer alone, and transformers' too."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import transformers
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from headrace.pipeline import Pipeline
from tests.zoo.exporting import (
    MASKED,
    POSITIONED,
    TOLERANCE,
    TYPED,
    answer_alone,
    export,
    node,
    relative_error,
    service,
    text_sample,
)

# RoBERTa and MPNet count positions from a padding id of 1.
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
WORDS = list("abcdefghijkl")
LIMIT = 16
# At transformers' usual 0.02, attention is nearly even and a row's answer hardly depends on its positions.
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "initializer_range": 0.4,
}
TOKENS = {"vocab_size": len(SPECIAL + WORDS), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}


@dataclass(frozen=True)
class Text:
    model: str
    inputs: tuple = MASKED
    output: str = "logits"
    config: dict = field(default_factory=dict)
    tokenizer: dict = field(default_factory=dict)
    template: str = "<s> $A </s>"
    odd_word: str = "東京"


HIDDEN, LEFT, NO_PAD = "last_hidden_state", {"padding_side": "left"}, {"pad_token": None}
BART = {
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "init_std": 0.4,
}
MOBILE = {"embedding_size": 8, "intra_bottleneck_size": 8, "num_feedforward_networks": 1}
TEXTS = {
    "bert": Text("BertModel", TYPED, HIDDEN),
    "bert-without-a-mask": Text("BertForSequenceClassification", ("input_ids",)),
    "bert-cut-on-the-left": Text("BertForTokenClassification", POSITIONED, tokenizer={"truncation_side": "left"}),
    "distilbert": Text("DistilBertForSequenceClassification", config={"hidden_dim": 32}),
    "roberta": Text("RobertaModel", output=HIDDEN),
    "roberta-with-positions": Text("RobertaModel", POSITIONED, HIDDEN),
    "mpnet": Text("MPNetModel", output=HIDDEN),
    "deberta": Text("DebertaV2Model", output=HIDDEN, config={"relative_attention": True, "pos_att_type": ["c2p"]}),
    "t5-encoder": Text("T5EncoderModel", output=HIDDEN, config={"d_kv": 8, "d_ff": 32}, template="$A </s>"),
    # It classifies the last position, whatever is there.
    "xlnet": Text(
        "XLNetForSequenceClassification",
        TYPED,
        config={"d_head": 8, "d_inner": 32, "use_mems_eval": False},
        tokenizer=LEFT,
        template="$A:0 </s>:0 <s>:2",
    ),
    # These find the last token by a padding id that only config.json has.
    "gpt2": Text("GPT2ForSequenceClassification", config={"pad_token_id": 2}, tokenizer=NO_PAD, template="$A"),
    "llama": Text("LlamaForSequenceClassification", config={"pad_token_id": 2}, tokenizer=NO_PAD, template="<s> $A"),
    # Its tokenizer says left, but its learned positions start at the first padded one.
    "gpt2-told-left": Text("GPT2ForSequenceClassification", tokenizer=LEFT, template="$A"),
    "gpt2-next-token": Text("GPT2LMHeadModel", MASKED, "next_logits", tokenizer=NO_PAD, template="$A"),
    "gpt2-with-positions": Text("GPT2LMHeadModel", POSITIONED, "next_logits", tokenizer=NO_PAD, template="$A"),
    "bart": Text("BartForSequenceClassification", config=BART),
    # It shares a batch's end tokens out evenly between the rows, and a text can spell one.
    "bart-with-end-tokens": Text("BartForSequenceClassification", config=BART, odd_word="</s>"),
    # These mix neighbouring positions without asking the mask.
    "convbert": Text("ConvBertModel", TYPED, HIDDEN, {"embedding_size": 16}),
    "mobilebert": Text("MobileBertModel", TYPED, HIDDEN, MOBILE),
}


def build(name, config):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**SIZES | config)).eval()
    # Biases and the padding token's vector start as zeros, which would hide a leak.
    for weights in model.parameters():
        weights.data += 0.1 * torch.randn_like(weights)
    return model


def save_tokenizer(text, folder):
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(SPECIAL + WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(text.template, special_tokens=[("<s>", 0), ("</s>", 2)])
    options = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"} | text.tokenizer
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=LIMIT, **options)
    tokenizer.save_pretrained(folder)
    return tokenizer


def open_pipeline(folder, model, sample, output, inputs, nodes, **options):
    model.config.save_pretrained(folder)
    export(model, sample, [output], folder / "model.onnx")
    content = service("tiny", {"source": "model.onnx", **options}, inputs, nodes, {output: f"model.{output}"})
    (file := folder / "service.yaml").write_text(yaml.dump(content, sort_keys=False))
    return Pipeline.from_file(file, "main", backend="onnxruntime")


def assert_rows_are_independent(pipeline, name, rows, reference):
    def answers(some):
        columns = pipeline({name: some})
        return [{output: column[at] for output, column in columns.items()} for at in range(len(some))]

    for row, batched in zip(rows, answers(rows), strict=True):
        (alone,), expected = answers([row]), reference(row)
        assert relative_error(alone, expected) < TOLERANCE, "alone, it differs from transformers"
        assert relative_error(batched, alone) < TOLERANCE, "in the batch, it differs from alone"
        assert relative_error(batched, expected) < TOLERANCE, "in the batch, it differs from transformers"


def noise(seed, shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_a_text_gets_the_answer_that_it_gets_alone(text, tmp_path):
    model, tokenizer = build(text.model, TOKENS | text.config), save_tokenizer(text, tmp_path)
    nodes = {
        "tokens": node("tokenize", "request", tokenizer="tokenizer.json", max_length=LIMIT),
        "model": node("infer", "tokens", model="main"),
    }
    # A text of no tokens has no answer in transformers.
    fewest = int(text.template == "$A")
    sentences = st.lists(st.sampled_from([*WORDS, text.odd_word]), min_size=fewest, max_size=LIMIT + 4).map(" ".join)

    def reference(row):
        typed = "token_type_ids" in text.inputs
        inputs = tokenizer(row, truncation=True, return_token_type_ids=typed, return_tensors="pt")
        return answer_alone(model, inputs, [text.output])

    @settings(max_examples=25)
    @given(st.lists(sentences, min_size=2, max_size=8))
    @example(["a b c d e", "f", "g h i", "j k l"])
    @example(["a b c d", f"e {text.odd_word} f {text.odd_word}"])
    @example([" ".join(WORDS * 2), " ".join(WORDS), " ".join(WORDS[:fewest])])
    def check(rows):
        assert_rows_are_independent(pipeline, "text", rows, reference)

    with open_pipeline(tmp_path, model, text_sample(text.inputs), text.output, {"text": "str"}, nodes) as pipeline:
        check()


@pytest.mark.parametrize(
    ("name", "config", "column", "shapes", "options"),
    [
        ("ViTForImageClassification", {"image_size": 16, "patch_size": 4}, "pixel_values", [(3, 16, 16)], {}),
        # Its convolutions take 400 samples for the first frame, and 320 for each one more.
        (
            "Wav2Vec2ForCTC",
            {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
            "input_values",
            [(1600,), (400,), (401,), (719,), (720,), (1599,)],
            {"min_length": 400},
        ),
    ],
    ids=["vit", "wav2vec2"],
)
def test_a_tensor_gets_the_answer_that_it_gets_alone(name, config, column, shapes, options, tmp_path):
    model, sample = build(name, config), {column: torch.zeros(2, *shapes[0])}
    inputs = {column: {"dtype": "float32", "shape": list(shapes[0]) if len(shapes) == 1 else [-1]}}
    nodes = {"model": node("infer", "request", model="main")}

    def reference(row):
        return answer_alone(model, {column: torch.from_numpy(row[None])}, ["logits"])

    @settings(max_examples=25)
    @given(st.lists(st.builds(noise, st.integers(0, 1000), st.sampled_from(shapes)), min_size=2, max_size=8))
    def check(rows):
        assert_rows_are_independent(pipeline, column, rows, reference)

    with open_pipeline(tmp_path, model, sample, "logits", inputs, nodes, **options) as pipeline:
        check()
