"""The models of the first half: the zoo's, BERT-base, and a decoder's attention layers."""

from pathlib import Path

import numpy as np
import onnx

from benchmarks.gpu.bundle import VECTORS_FILE, save_vectors
from benchmarks.gpu.decode_step import PAST, PRESENT, ROOMS, TOKENS
from benchmarks.measure import open_session
from benchmarks.zoo import ZOO, Tokens, ZooModel

SOURCES = ZOO | {
    "bert": ZooModel(
        "bert",
        "dslim/bert-base-NER",
        Tokens(28996, ("input_ids", "attention_mask", "token_type_ids")),
        model_class="AutoModelForTokenClassification",
    )
}
DECODER_HINTS = {
    "new": {"min": 1, "opt": 1, "max": TOKENS},
    "total": {"min": 1, "opt": TOKENS, "max": ROOMS[-1]},
    "past": {"min": 0, "opt": ROOMS[0], "max": ROOMS[-1]},
}


def write_decoder(path: Path, layers: int = 16, heads: int = 8, kv_heads: int = 4, width: int = 64) -> None:
    """In float16, spelled as by GenAI's builder. Its layers share their weights, to keep the bundle small."""
    hidden, random = heads * width, np.random.default_rng(0)
    body = "".join(
        f"""n{n} = LayerNormalization (x{n}, gain) qkv{n} = MatMul (n{n}, up)
        a{n}, {PRESENT}key{n}, {PRESENT}value{n} = com.microsoft.GroupQueryAttention
            <num_heads = {heads}, kv_num_heads = {kv_heads}>
            (qkv{n}, , , {PAST}key{n}, {PAST}value{n}, last32, length32)
        o{n} = MatMul (a{n}, down) x{n + 1} = Add (x{n}, o{n}) """
        for n in range(layers)
    )
    caches = [f"{kind}{n}" for n in range(layers) for kind in ("key", "value")]
    pasts = ", ".join(f"float16[1, {kv_heads}, past, {width}] {PAST}{name}" for name in caches)
    presents = ", ".join(f"float16[?, ?, ?, ?] {PRESENT}{name}" for name in caches)
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 20, "com.microsoft": 1]>
        decoder (float16[1, new, {hidden}] x0, int64[1, total] mask, {pasts})
        => (float16[1, new, {hidden}] x{layers}, {presents}) <int64[1] axis = {{1}}, int64 one = {{1}}> {{
        lengths = ReduceSum <keepdims = 0> (mask, axis) last = Sub (lengths, one)
        last32 = Cast <to = 6> (last)
        shape = Shape (mask) length = Gather (shape, one) length32 = Cast <to = 6> (length) {body} }}"""
    )
    weights = {
        "gain": np.ones(hidden),
        "up": random.normal(0, hidden**-0.5, (hidden, hidden + 2 * kv_heads * width)),
        "down": random.normal(0, hidden**-0.5, (hidden, hidden)),
    }
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array.astype(np.float16), name) for name, array in weights.items()
    )
    onnx.save(model, path)


def write_step(decoder: Path, folder: Path) -> None:
    """A step that fills its cache, with the original's first output. Two values are enough, and compress."""
    session, random = open_session(decoder, 1), np.random.default_rng(0)
    sizes = {"new": 1, "past": TOKENS, "total": TOKENS}
    shapes = {value.name: [sizes.get(size, size) for size in value.shape] for value in session.get_inputs()}
    feeds = {name: random.choice(np.array([-1, 1], np.float16), shape) for name, shape in shapes.items()}
    feeds["mask"] = np.ones(shapes["mask"], np.int64)
    name = session.get_outputs()[0].name
    save_vectors(folder / VECTORS_FILE, feeds, {name: session.run([name], feeds)[0]})
