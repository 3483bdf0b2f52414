"""A decoder with a KV cache, laid out as Optimum exports one, gets one artifact for prefill and decode."""

import numpy as np
import pytest

from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import assert_equal_values, compile_artifact, model

LAYERS, HEADS, HEAD, VOCABULARY = 2, 2, 8, 50
WIDTH = HEADS * HEAD
CACHE = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]

# The mask is built from the sizes of the ids and the cache, and only then meets attention_mask.
EMBEDDING = """
    ids_shape = Shape (input_ids)  batch = Gather (ids_shape, zero)  length = Gather (ids_shape, one)
    past_shape = Shape ("past_key_values.0.key")  past = Gather (past_shape, two)  total = Add (past, length)
    rows = Range (past, total, one)  columns = Range (zero, total, one)
    column = Unsqueeze (rows, ones)  is_future = Greater (columns, column)
    padding = Equal (attention_mask, zero)  is_padding = Unsqueeze (padding, middle)
    hidden = Or (is_future, is_padding)  mask = Where (hidden, lowest, nothing)
    batches = Unsqueeze (batch, zeros)  lengths = Unsqueeze (length, zeros)
    split = Concat <axis = 0> (batches, lengths, heads)  merged = Concat <axis = 0> (batches, lengths, width)
    words = Gather (word_table, input_ids)  places = Gather (place_table, position_ids)
    x0 = Add (words, places)
"""
LAYER = """
    n# = LayerNormalization (x#, gain)  qkv# = MatMul (n#, qkv_weights#)
    q#, k#, v# = Split <axis = 2, num_outputs = 3> (qkv#)
    qs# = Reshape (q#, split)  ks# = Reshape (k#, split)  vs# = Reshape (v#, split)
    qt# = Transpose <perm = [0, 2, 1, 3]> (qs#)  kt# = Transpose <perm = [0, 2, 1, 3]> (ks#)
    vt# = Transpose <perm = [0, 2, 1, 3]> (vs#)
    "present.#.key" = Concat <axis = -2> ("past_key_values.#.key", kt#)
    "present.#.value" = Concat <axis = -2> ("past_key_values.#.value", vt#)
    keys# = Transpose <perm = [0, 1, 3, 2]> ("present.#.key")
    scores# = MatMul (qt#, keys#)  masked# = Add (scores#, mask)  shares# = Softmax (masked#)
    mixed# = MatMul (shares#, "present.#.value")  turned# = Transpose <perm = [0, 2, 1, 3]> (mixed#)
    joined# = Reshape (turned#, merged)  active# = Gelu (joined#)  step# = MatMul (active#, out_weights#)
    x@ = Add (x#, step#)
"""


def decoder():
    random = np.random.default_rng(0)
    shapes = {"word_table": (VOCABULARY, WIDTH), "place_table": (512, WIDTH), "head": (WIDTH, VOCABULARY)}
    for layer in range(LAYERS):
        shapes |= {f"qkv_weights{layer}": (WIDTH, 3 * WIDTH), f"out_weights{layer}": (WIDTH, WIDTH)}
    weights = {name: random.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}

    def cache(prefix, length):
        return ", ".join(f'float[batch_size, {HEADS}, "{length}", {HEAD}] "{prefix}.{n}"' for n in CACHE)

    layers = "".join(LAYER.replace("#", str(n)).replace("@", str(n + 1)) for n in range(LAYERS))
    return model(
        f"""g (int64[batch_size, sequence_length] input_ids, int64[batch_size, sequence_length] position_ids,
              int64[batch_size, "past_sequence_length + 1"] attention_mask,
              {cache("past_key_values", "past_sequence_length")})
        => (float[batch_size, sequence_length, {VOCABULARY}] logits,
            {cache("present", "past_sequence_length + 1")})
        <int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64[1] zeros = {{0}},
         int64[1] ones = {{1}}, int64[2] middle = {{1, 2}}, int64[2] heads = {{{HEADS}, {HEAD}}},
         int64[1] width = {{{WIDTH}}}, float lowest = {{-3.4e38}}, float nothing = {{0}}>
        {{ {EMBEDDING} {layers} logits = MatMul (x{LAYERS}, head) }}""",
        initializers=weights | {"gain": np.ones(WIDTH, np.float32)},
    )


def generate(session, steps=8):
    """Greedy generation from an empty cache, for two prompts of which one is padded on the left."""
    ids, mask = np.array([[3, 41, 5, 9, 26], [0, 0, 7, 18, 2]]), np.array([[1] * 5, [0, 0, 1, 1, 1]])
    cache = [np.zeros((2, HEADS, 0, HEAD), np.float32)] * len(CACHE)
    for _ in range(steps):
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, -ids.shape[1] :]
        feeds = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        feeds |= {f"past_key_values.{name}": past for name, past in zip(CACHE, cache, strict=True)}
        logits, *cache = session.run(None, feeds)
        ids, mask = logits[:, -1:].argmax(axis=-1), np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        yield from (ids, logits, *cache)


PREFILL_AND_DECODE = [
    {"sequence_length": 1, "past_sequence_length": 20},
    {"sequence_length": 12, "past_sequence_length": 0},
]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "hints": "batch_size=1..2,sequence_length=1..32,past_sequence_length=0..63",
            "profiles": PREFILL_AND_DECODE,
        },
    ],
    ids=["free", "profiles"],
)
@pytest.mark.slow
def test_one_artifact_generates_what_the_original_does(tmp_path, settings):
    artifact = compile_artifact(decoder(), tmp_path, **settings)
    report = artifact.report
    assert not report.fallback_nodes and len(report.partitions) == 1
    assert report.summary.verified == "model"
    checked = [check.dimensions for check in report.checks if not check.skipped]
    assert any(sizes["past_sequence_length"] == 0 and sizes["sequence_length"] > 0 for sizes in checked)
    assert any(sizes["past_sequence_length"] > 1 and sizes["sequence_length"] == 1 for sizes in checked)
    expected = generate(open_session(artifact.original))
    for ours, theirs in zip(generate(artifact.session()), expected, strict=True):
        assert_equal_values(ours, theirs)
