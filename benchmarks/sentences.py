"""A text model's agreement with its original on real sentences, which no check or calibration sees."""

from collections.abc import Iterator

import numpy as np
import onnxruntime

from benchmarks.zoo import Feeds, ZooModel

SENTENCES = (
    "The cat sat on the mat.",
    "Stock markets fell sharply on Monday after the central bank raised interest rates.",
    "How do I reset my password?",
    "A man is playing a guitar on stage while the crowd sings along.",
    "Photosynthesis converts light energy into chemical energy.",
    "ok",
    "The package arrived two days late, and the box was damaged, but support sent a replacement at once.",
    "Paris is the capital of France.",
)


def tokenised(model: ZooModel, like: Feeds) -> Iterator[Feeds]:
    """Each sentence, cut or padded to the shape of these inputs."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model.repository)
    batch, length = like["input_ids"].shape
    for sentence in SENTENCES:
        ids = tokenizer(sentence)["input_ids"][:length]
        feeds = {name: np.zeros((batch, length), np.int64) for name in like}
        feeds["input_ids"][:, : len(ids)], feeds["attention_mask"][:, : len(ids)] = ids, 1
        yield feeds


def cosine(ours: onnxruntime.InferenceSession, original: onnxruntime.InferenceSession, feeds: Feeds) -> float:
    """Of the first outputs. One with a row for each token is first pooled over the real tokens."""
    a, b = (session.run(None, feeds)[0].astype(np.float64) for session in (ours, original))
    if "attention_mask" in feeds and a.ndim == 3:
        a, b = ((each * feeds["attention_mask"][..., None]).sum(1) for each in (a, b))
    return float(np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b)))
