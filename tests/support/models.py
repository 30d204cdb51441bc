"""Small ONNX models with seeded weights."""

import numpy as np
import onnx
import onnx.parser


def save(path, text, opset=17, **weights):
    """`text` is a graph in ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}, "ai.onnx.ml" : 3]> graph {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, path)
    return path


def weights(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)


def scorer(path, seed=0):
    """32 floats through a 32 x 64 x 1 network."""
    text = """(float[n, 32] x) => (float[n, 1] score) {
        product = MatMul(x, first)
        hidden = Relu(product)
        score = MatMul(hidden, second)
    }"""
    return save(path, text, first=weights(32, 64, seed=seed), second=weights(64, 1, seed=seed))


def scores(x, seed=0):
    return np.maximum(x @ weights(32, 64, seed=seed), 0) @ weights(64, 1, seed=seed)


def encoder(path, vocabulary, width=8, seed=0):
    """A BERT's interface. Each position takes in the others that the mask marks, so bad padding shows."""
    text = f"""(int64[n, t] input_ids, int64[n, t] attention_mask, int64[n, t] token_type_ids)
            => (float[n, t, {width}] last_hidden_state) {{
        ids = Add(input_ids, token_type_ids)
        vectors = Gather(table, ids)
        flat = Cast<to = 1>(attention_mask)
        mask = Unsqueeze(flat, one)
        context = MatMul(mask, vectors)
        mixed = Add(vectors, context)
        last_hidden_state = Tanh(mixed)
    }}"""
    table = np.random.default_rng(seed).standard_normal((vocabulary, width), np.float32) / np.float32(8)
    return save(path, text, table=table, one=np.array([1]))


def train_tokenizer(path, texts, vocabulary):
    """A BERT tokenizer, for machines that can't download one. Returns the size of its vocabulary."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    trainer = trainers.WordPieceTrainer(vocab_size=vocabulary, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(path))
    return tokenizer.get_vocab_size()
