"""Real English of mixed length: the Python Language Reference, as Python ships it for `help()`."""

import random
import re
from pydoc_data.topics import topics


def english(count, seed=0):
    """Headings, sentences and paragraphs, shuffled, and repeated if there are too few."""
    paragraphs = [" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")]
    prose = [text for text in paragraphs if sum(map(str.isalpha, text)) > 0.7 * len(text) > 0]
    sentences = [sentence for text in prose for sentence in re.split(r"(?<=\.) (?=[A-Z])", text)]
    texts = sorted({*prose, *sentences})
    generator, chosen = random.Random(seed), []
    while len(chosen) < count:
        chosen += generator.sample(texts, len(texts))
    return chosen[:count]
