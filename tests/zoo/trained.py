"""Trained models from the Hub: how each is exported and served, what it is sent, and what its own library answers."""

import io
import shutil
from dataclasses import dataclass
from importlib.resources import files

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image

from tests.support.english import english
from tests.zoo.exporting import MASKED, POSITIONED, TOLERANCE, TYPED, answer_alone, export, node, service, text_sample

ODD_TEXTS = [
    "",
    "?",
    "東京は日本の首都です。",
    "Привет, как дела? Всё хорошо.",
    "Die Straße war nass, und Jürgen kam zu spät nach Köln.",
    "مرحبا بالعالم",
    "Loved it 😍🎉\nwould\tgo again",
    "Ada Lovelace met Charles Babbage in London.",
]
QUESTIONS = ["Why?", "What is raised?", "Which method is called when an attribute is not found?", "Wer ist das?"]
PHOTOS = ["chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "astronaut.png", "camera.png", "text.png"]
PHOTOS += ["retina.jpg", "hubble_deep_field.jpg", "microaneurysms.png", "page.png", "color.png"]
HIDDEN = ("last_hidden_state",)


@dataclass(frozen=True)
class Trained:
    family: str
    repository: str
    loader: str
    outputs: tuple = ("logits",)
    dynamo: bool = False
    opset: int | None = None
    tolerance: float = TOLERANCE

    def load(self):
        return getattr(transformers, self.loader).from_pretrained(self.repository, dtype=torch.float32).eval()

    def save(self, folder):
        model = self.load()
        model.config.save_pretrained(folder)
        self.preprocessor().save_pretrained(folder)
        export(model, self.sample(), self.outputs, folder / "model.onnx", self.dynamo, self.opset)

    def service(self, name, inputs, nodes, outputs=None, **options):
        model = {"source": name, "precision": "fp16", **options}
        return service(name, model, inputs, nodes, outputs or {one: f"model.{one}" for one in self.outputs})

    def answers(self, requests):
        model, preprocessor = self.load(), self.preprocessor()
        return [answer_alone(model, self.prepare(preprocessor, **one), self.outputs) for one in requests]


@dataclass(frozen=True)
class Text(Trained):
    inputs: tuple = MASKED
    max_length: int | None = 512
    pairs: bool = False

    def preprocessor(self):
        return transformers.AutoTokenizer.from_pretrained(self.repository)

    def sample(self):
        return text_sample(self.inputs)

    def service(self, name, after=None, outputs=None):
        limit = {"max_length": self.max_length} if self.max_length else {}
        nodes = {
            "tokens": node("tokenize", "request", tokenizer="model://main/tokenizer.json", **limit),
            "model": node("infer", "tokens", model="main"),
        }
        inputs = {"text": "str"} | ({"text_pair": "str"} if self.pairs else {})
        return super().service(name, inputs, nodes | (after or {}), outputs)

    def requests(self):
        words, tokenizer = " ".join(english(200, seed=1)).split(), self.preprocessor()
        # Only rows of nearly one length are padded to share a piece, so many are short.
        counts = [*range(1, 21), 110, 270, 1500]
        texts = [*ODD_TEXTS, *(" ".join(words[count : 2 * count]) for count in counts), *english(30)]
        if self.pairs:
            return [{"text": QUESTIONS[at % len(QUESTIONS)], "text_pair": text} for at, text in enumerate(texts)]
        # A text of no tokens has no answer in transformers.
        return [{"text": text} for text in texts if text or tokenizer(text).input_ids]

    def prepare(self, tokenizer, text, text_pair=None):
        # Outside a list, an empty second text would be taken for none.
        pair, typed = None if text_pair is None else [text_pair], "token_type_ids" in self.inputs
        cut = {"truncation": True, "max_length": self.max_length}
        return tokenizer([text], pair, **cut, return_token_type_ids=typed, return_tensors="pt")


@dataclass(frozen=True)
class Sentences(Text):
    loader: str = "AutoModel"
    outputs: tuple = HIDDEN
    normalized: bool = False

    def save(self, folder):
        super().save(folder)
        shutil.copy(hf_hub_download(self.repository, "sentence_bert_config.json"), folder)

    def service(self, name):
        after = {"pooled": node("mean_pool", {"x": "model.last_hidden_state", "mask": "tokens.attention_mask"})}
        after |= {"unit": node("normalize", {"x": "pooled.y"})} if self.normalized else {}
        return super().service(name, after, {"embedding": "unit.y" if self.normalized else "pooled.y"})

    def answers(self, requests):
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(self.repository, device="cpu")
        return [{"embedding": model.encode(one["text"])} for one in requests]


@dataclass(frozen=True)
class Photo(Trained):
    #: In place of the processor's own, where that keeps each photo's shape, which `decode_image` can't.
    size: tuple | None = None
    #: Resizing may round a pixel to the next grey level.
    tolerance: float = 5e-3

    def preprocessor(self):
        size = {"size": {"height": self.size[0], "width": self.size[1]}} if self.size else {}
        return transformers.AutoImageProcessor.from_pretrained(self.repository, backend="pil", **size)

    def sample(self):
        photos = [Image.new("RGB", (300, 300))] * 2
        return {"pixel_values": self.preprocessor()(photos, return_tensors="pt").pixel_values}

    def service(self, name):
        own = self.preprocessor()
        size = {"resize": own.size.shortest_edge or [own.size.height, own.size.width]}
        size |= {"crop": own.crop_size.height, "centering": "floor"} if own.do_center_crop else {}
        nodes = {
            "pixels": node(
                "decode_image", "request", **size, interpolation=Image.Resampling(own.resample).name.lower()
            ),
            "scaled": node("scale_image", {"x": "pixels.y"}, mean=list(own.image_mean), std=list(own.image_std)),
            "model": node("infer", {"pixel_values": "scaled.y"}, model="main"),
        }
        return super().service(name, {"image": "bytes"}, nodes)

    def requests(self):
        return [{"image": (files("skimage.data") / name).read_bytes()} for name in PHOTOS]

    def prepare(self, processor, image):
        return processor(Image.open(io.BytesIO(image)).convert("RGB"), return_tensors="pt")


@dataclass(frozen=True)
class Sound(Trained):
    def preprocessor(self):
        return transformers.AutoFeatureExtractor.from_pretrained(self.repository)

    def sample(self):
        return {"input_values": torch.zeros(2, 16000)}

    def service(self, name):
        inputs = {"input_values": {"dtype": "float32", "shape": [-1]}}
        return super().service(name, inputs, {"model": node("infer", "request", model="main")}, min_length=400)

    def requests(self):
        """Rising tones in noise, which the caller normalises."""
        extractor, random = self.preprocessor(), np.random.default_rng(0)
        lengths = [400, 400, 401, 719, 720, 1600, 1600, 1600, 1605, 8000, 8000, 16000, 16000, 16001, 48000, 80000]
        sounds = [np.sin(np.arange(count) ** 1.2 / 50) + random.normal(0, 0.3, count) for count in lengths]
        return [{"input_values": extractor(one, sampling_rate=16000).input_values[0].tolist()} for one in sounds]

    def prepare(self, _, input_values):
        return {"input_values": torch.tensor([input_values])}


# A vector for each of 512 tokens would not fit in a Kafka record.
STATES = {"outputs": HIDDEN, "max_length": 256}
NEXT_TOKEN = {"loader": "AutoModelForCausalLM", "outputs": ("next_logits",), "max_length": 256}
MODELS = {
    "mpnet": Sentences("MPNet", "sentence-transformers/all-mpnet-base-v2", max_length=None, normalized=True),
    "multilingual": Sentences(
        "BERT, Unigram",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        dynamo=True,
        inputs=TYPED,
        max_length=128,
    ),
    "sst2": Text(
        "DistilBERT",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        opset=14,
    ),
    "ner": Text("BERT", "dslim/bert-base-NER", "AutoModelForTokenClassification", opset=14, inputs=TYPED),
    "squad": Text(
        "DistilBERT, pairs",
        "distilbert/distilbert-base-cased-distilled-squad",
        "AutoModelForQuestionAnswering",
        ("start_logits", "end_logits"),
        dynamo=True,
        max_length=384,
        pairs=True,
    ),
    "roberta": Text("RoBERTa", "FacebookAI/roberta-base", "AutoModel", **STATES, inputs=POSITIONED),
    "distilgpt2": Text("GPT-2", "distilbert/distilgpt2", **NEXT_TOKEN, opset=14, inputs=POSITIONED),
    "smollm2": Text("Llama", "HuggingFaceTB/SmolLM2-135M-Instruct", **NEXT_TOKEN),
    "t5": Text("T5 encoder", "google-t5/t5-small", "T5EncoderModel", **STATES, dynamo=True),
    "vit": Photo("ViT", "google/vit-base-patch16-224", "AutoModelForImageClassification", opset=14),
    "dinov2": Photo("DINOv2", "facebook/dinov2-small", "AutoModel", ("pooler_output",), dynamo=True),
    "detr": Photo(
        "DETR", "facebook/detr-resnet-50", "AutoModelForObjectDetection", ("logits", "pred_boxes"), size=(480, 640)
    ),
    "wav2vec2": Sound("wav2vec2", "facebook/wav2vec2-base-960h", "AutoModelForCTC"),
}
