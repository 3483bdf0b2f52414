"""Attention over a cache, and calls that bind one buffer to both past and present."""

import numpy as np
import onnxruntime

from tests.support import model
from tests.support.graphs import normal

HEADS, KV_HEADS, WIDTH = 4, 2, 32


def grouped_attention(attributes="", *, dtype="float", packed=True, rotated=0, normalised=False, extras=()):
    """As GenAI's builder spells it: the mask only gives lengths. `extras` are positions, bias or sinks."""
    floats = {"float": np.float32, "float16": np.float16}[dtype]
    angles = np.arange(512)[:, None] * 0.9 ** np.arange(rotated // 2)
    weights = {"cos": np.cos(angles).astype(floats), "sin": np.sin(angles).astype(floats)} if rotated else {}
    sizes = [HEADS * WIDTH, KV_HEADS * WIDTH, KV_HEADS * WIDTH]
    weights |= {"w": (normal(16, sum(sizes)) / 4).astype(floats), "parts": np.array(sizes)}
    optional = ", cos, sin" * bool(rotated)
    if normalised:
        weights |= {f"{name}_gain": (1 + normal(WIDTH, seed=ord(name)) / 4).astype(floats) for name in "qk"}
        optional = (optional or ", , ") + ", , , , , , q_gain, k_gain"
    if extras:
        weights["sinks"] = (2 * normal(HEADS)).astype(floats)
        optional = (optional or ", , ") + "".join(f", {n * (n in extras)}" for n in ("positions", "bias"))
        optional = optional + ", sinks" if "sinks" in extras else optional.rstrip(", ")
    more = ", int64[batch, new] positions" * ("positions" in extras)
    more += f", {dtype}[batch, 1, new, total] bias" * ("bias" in extras)
    cache = f"{dtype}[batch, {KV_HEADS}, past, width]"
    return model(
        f"""g ({dtype}[batch, new, 16] x, int64[batch, total] mask,
            {cache} past_key, {cache} past_value{more})
        => ({dtype}[batch, new, {sizes[0]}] y, {dtype}[?, ?, ?, ?] key, {dtype}[?, ?, ?, ?] value)
        <int64[1] axis = {{1}}, int64 one = {{1}}> {{
        lengths = ReduceSum<keepdims = 0>(mask, axis) last = Sub(lengths, one) last32 = Cast<to = 6>(last)
        shape = Shape(mask) length = Gather(shape, one) length32 = Cast<to = 6>(length)
        qkv = MatMul(x, w) {"" if packed else "q, k, v = Split<axis = 2>(qkv, parts)"}
        y, key, value = com.microsoft.GroupQueryAttention
            <num_heads = {HEADS}, kv_num_heads = {KV_HEADS}, do_rotary = {int(rotated > 0)}{attributes}>
            ({"qkv, , " if packed else "q, k, v"}, past_key, past_value,
            last32, length32{optional}) }}""",
        initializers=weights,
    )


def step(new, lengths, room, dtype=np.float32):
    """Feeds in which the sequences have these lengths after the call. The cache's unused slots hold NaN."""
    lengths, total = np.array(lengths)[:, None], max(lengths)
    is_used = (np.arange(room) < (lengths - new) * (total > new))[:, None, :, None]
    caches = (np.where(is_used, normal(len(lengths), KV_HEADS, room, WIDTH, seed=n), np.nan) for n in (1, 2))
    feeds = {"x": normal(len(lengths), new, 16), "past_key": next(caches), "past_value": next(caches)}
    return {name: x.astype(dtype) for name, x in feeds.items()} | {
        "mask": (np.arange(total) < lengths).astype(np.int64)
    }


def run_in_place(session, feeds, pairs):
    """`pairs` maps outputs to the inputs whose buffers they share."""
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(np.array(x)) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        if output.name in pairs:
            binding.bind_ortvalue_output(output.name, values[pairs[output.name]])
        else:
            binding.bind_output(output.name)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def cuda_decoder(hidden=64, vocabulary=88):
    """A layer of Qwen3 in float16 and int4, as GenAI's builder writes it for CUDA, with a tied embedding."""
    random, sizes = np.random.default_rng(0), [HEADS * WIDTH, KV_HEADS * WIDTH, KV_HEADS * WIDTH]
    angles = np.arange(2048)[:, None] * 0.7 ** np.arange(WIDTH // 2)
    weights = {"cos": np.cos(angles), "sin": np.sin(angles)}
    weights |= {"gain": 1 + normal(hidden) / 8, "head_gain": 1 + normal(WIDTH) / 8}
    integers = {"parts": np.array(sizes), "flat": np.array([vocabulary, hidden // 2])}

    def product(name, x, k, n):
        integers[f"{name}_codes"] = random.integers(0, 256, (n, k // 32, 16), np.uint8)
        weights[f"{name}_scales"] = random.uniform(-0.3, 0.3, (n, k // 32)) / k**0.5
        settings = f"K = {k}, N = {n}, bits = 4, block_size = 32"
        return f"{name} = com.microsoft.MatMulNBits <{settings}> ({x}, {name}_codes, {name}_scales)"

    past, present = (f"float16[batch, {KV_HEADS}, {length}, width]" for length in ("past", "total"))
    return model(
        f"""g (int64[batch, new] ids, int64[batch, total] mask, {past} past_key, {past} past_value)
        => (float16[batch, new, {vocabulary}] head, {present} key, {present} value)
        <int64[1] axis = {{1}}, int64 one = {{1}}> {{
        lengths = ReduceSum<keepdims = 0>(mask, axis) last = Sub(lengths, axis) last32 = Cast<to = 6>(last)
        shape = Shape(mask) length = Gather(shape, one) length32 = Cast<to = 6>(length)
        table = Reshape(head_codes, flat)
        x = com.microsoft.GatherBlockQuantized<bits = 4, block_size = 32>(table, ids, head_scales)
        n = SimplifiedLayerNormalization(x, gain) {product("qkv", "n", hidden, sum(sizes))}
        q, k, v = Split<axis = -1>(qkv, parts)
        a, key, value = com.microsoft.GroupQueryAttention
            <num_heads = {HEADS}, kv_num_heads = {KV_HEADS}, do_rotary = 1>
            (q, k, v, past_key, past_value, last32, length32, cos, sin, , , , , , head_gain, head_gain)
        {product("o", "a", sizes[0], hidden)}
        m, , , skip = com.microsoft.SkipSimplifiedLayerNormalization(x, o, gain)
        {product("gate", "m", hidden, 96)} {product("up", "m", hidden, 96)}
        s = Sigmoid(gate) swish = Mul(gate, s) gated = Mul(swish, up) {product("down", "gated", 96, hidden)}
        y = com.microsoft.SkipSimplifiedLayerNormalization(skip, down, gain)
        {product("head", "y", hidden, vocabulary)} }}""",
        opset=22,
        initializers=integers | {name: x.astype(np.float16) for name, x in weights.items()},
    )


def quantised_decoder(layers, hidden=64, vocabulary=96, opset=20):
    """In int4 with int8 activations, as GenAI's builder writes it. It has two heads, and one of keys."""
    random, width = np.random.default_rng(0), hidden // 2
    angles = (np.arange(2048)[:, None] * 0.7 ** np.arange(width // 2)).astype(np.float32)
    weights = {"cos": np.cos(angles), "sin": np.sin(angles), "gain": np.ones(hidden, np.float32)}
    weights["table"] = normal(vocabulary, hidden)

    def product(name, x, k, n):
        weights[f"{name}_codes"] = random.integers(0, 256, (n, k // 32, 16), np.uint8)
        weights[f"{name}_scales"] = (random.choice([-0.2, 0.2], (n, k // 32)) / k**0.5).astype(np.float32)
        settings = f"K = {k}, N = {n}, bits = 4, block_size = 32, accuracy_level = 4"
        return f"{name} = com.microsoft.MatMulNBits <{settings}> ({x}, {name}_codes, {name}_scales)"

    body = "".join(
        f"""n{n} = SimplifiedLayerNormalization (x{n}, gain) {product(f"qkv{n}", f"n{n}", hidden, 2 * hidden)}
        a{n}, key{n}, value{n} = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
            (qkv{n}, , , past_key{n}, past_value{n}, last32, length32, cos, sin)
        {product(f"down{n}", f"a{n}", hidden, hidden)} x{n + 1} = Add (x{n}, down{n}) """
        for n in range(layers)
    )
    caches = [f"{kind}{n}" for n in range(layers) for kind in ("key", "value")]
    pasts = ", ".join(f"float[batch, 1, past, {width}] past_{name}" for name in caches)
    presents = ", ".join(f"float[?, ?, ?, ?] {name}" for name in caches)
    return model(
        f"""g (int64[batch, new] ids, int64[batch, total] mask, {pasts})
        => (float[batch, new, {vocabulary}] head, {presents}) <int64[1] axis = {{1}}, int64 one = {{1}}> {{
        lengths = ReduceSum<keepdims = 0>(mask, axis) last = Sub(lengths, one) last32 = Cast<to = 6>(last)
        shape = Shape(mask) length = Gather(shape, one) length32 = Cast<to = 6>(length)
        x0 = Gather (table, ids) {body} {product("head", f"x{layers}", hidden, vocabulary)} }}""",
        opset=opset,
        initializers=weights,
    )


def hybrid_decoder(attention):
    """A layer of linear attention as GenAI's builder writes Qwen3.5's, and one of attention with these
    attributes, unless they are None."""
    weights = {
        "table": normal(50, 32),
        "w": normal(32, 96) / 6,
        "taps": normal(96, 1, 4),
        "gain": 1 + normal(16) / 4,
    }
    weights |= {"gates": normal(32, 2) / 6, "bias": normal(2), "scale": -abs(normal(2))}
    weights |= {"cos": np.cos(normal(2048, 8)), "sin": np.sin(normal(2048, 8))}
    inputs = "int64[batch, new] ids, float[batch, 96, 3] past_taps, float[batch, 2, 16, 16] past_state"
    outputs = "float[batch, new, 32] y, float[batch, 96, 3] next_taps, float[batch, 2, 16, 16] state"
    attends = "y = Identity (h)"
    if attention is not None:
        inputs += ", int64[batch, total] mask, int64[3, batch, new] position_ids"
        inputs += ", float[batch, 2, room, 16] past_key, float[batch, 2, room, 16] past_value"
        outputs += ", float[?, ?, ?, ?] key, float[?, ?, ?, ?] value"
        attends = f"""
        lengths = ReduceSum<keepdims = 0>(mask, axis) last = Sub(lengths, one) last32 = Cast<to = 6>(last)
        shape = Shape(mask) length = Gather(shape, one) length32 = Cast<to = 6>(length)
        r = com.microsoft.MRotaryEmbedding<num_heads = 2, mrope_section = [4, 2, 2]>
            (h, position_ids, cos, sin)
        y, key, value = com.microsoft.GroupQueryAttention
            <{attention}{", " * bool(attention)}num_heads = 2, kv_num_heads = 2>
            (r, r, h, past_key, past_value, last32, length32)"""
    return model(
        f"""g ({inputs}) => ({outputs}) <int64[1] axis = {{1}}, int64 one = {{1}}> {{
        x = Gather(table, ids) qkv = MatMul(x, w) a = MatMul(x, gates) rows = Transpose<perm = [0, 2, 1]>(qkv)
        mixed, next_taps = com.microsoft.CausalConvWithState<activation = "silu">(rows, taps, , past_taps)
        columns = Transpose<perm = [0, 2, 1]>(mixed) q, k, v = Split<axis = 2, num_outputs = 3>(columns)
        unit = LpNormalization(k) decay, rate = com.microsoft.LinearAttentionGate(a, bias, scale, a)
        o, state = com.microsoft.LinearAttention<q_num_heads = 2, kv_num_heads = 2>
            (q, unit, v, past_state, decay, rate)
        h = com.microsoft.GatedRMSNorm(o, gain, x) {attends} }}""",
        initializers=weights,
    )
