"""A graph that grows a node at a time. ORT runs each new node, which gives its shapes and proves it valid."""

import math
import platform
import random
from functools import cache

import numpy as np
import onnx

from kiln.compiler.frontend.lower.rules.block_quantization import NIBBLES
from tests.fuzz import values
from tests.fuzz.cases import Node, Rejected, Tensor

SIZE_SETS = 3
FEEDS = [(style, sizes) for style in values.STYLES for sizes in range(SIZE_SETS)]
FEEDS += [(values.partly_zero, 0), (values.partly_zero, 1)]
MOST_ELEMENTS = 20_000

# Small, but on both sides of each vector width.
_SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 16, 17, 33)
# Kiln rounds float16 where ORT does on x86, which is not where it does on Arm.
_SKIPPED_TYPES = () if platform.machine() == "x86_64" else ("float16",)
_FLAG = (0, 1)
# Any rule that implements an attribute of one of these names gets these values for it.
_ATTRIBUTES = {
    **dict.fromkeys(("alpha", "beta", "gamma", "bias", "lambd"), (0.25, 1.0, 1.5, 0.1, -0.5, 0.0)),
    **dict.fromkeys(("keepdims", "select_last_index", "noop_with_empty_axes", "fmod", "upper"), _FLAG),
    **dict.fromkeys(("detect_negative", "detect_positive", "ceil_mode", "count_include_pad"), _FLAG),
    **dict.fromkeys(("storage_order", "align_corners", "exclude_outside", "interleaved"), _FLAG),
    **dict.fromkeys(("is_causal", "unidirectional", "linear_before_reset", "input_forget"), _FLAG),
    "antialias": _FLAG,
    **dict.fromkeys(("left_window_size", "right_window_size"), (-1, -1, 0, 2)),
    "epsilon": (1e-12, 1e-5, 0.1),
    "p": (1, 2, 3),
    "scale": (0.25, 1.0),
    "softcap": (0.0, 2.0),
    "clip": (0.5, 3.0),
    "cubic_coeff_a": (-0.5, -0.75),
    "extrapolation_value": (0.0, 7.0),
    "mask_filter_value": (-1e4, -100.0),
    "spatial_scale": (0.5, 1.0),
    "ignore_index": (0, 1),
}


class Misfit(Exception):
    """The op cannot follow the graph's last tensor."""


def size_at(size, sizes):
    return size if isinstance(size, int) else size[sizes]


def name_of(rule):
    return ".".join(filter(None, (rule.domain, rule.op_type)))


@cache
def schema_of(op, opset):
    """None for an op that the standard does not have at this opset."""
    try:
        return onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        return None


class Draft:
    def __init__(self, seed, opset):
        self.random, self.opset = random.Random(f"draft {seed}"), opset
        self.varying = self.pick(0, 0.4, 0.8)  # the share of sizes that are symbolic
        self.nodes, self.tensors, self.constants = [], {}, {}
        self.feeds = [{} for _ in FEEDS]
        # In a hard feed with a shared seed, inputs of one shape are equal.
        self.shared_seeds = [
            self.random.getrandbits(32) if style is values.hard and self.maybe() else None
            for style, _ in FEEDS
        ]
        self.last = self.rule = None

    def pick(self, *choices):
        return self.random.choice(choices)

    def maybe(self, chance=0.5):
        return self.random.random() < chance

    def optional(self, value):
        return value if self.maybe() else None

    def between(self, low, high, count=None):
        if count is None:
            return self.random.randint(low, high)
        return [self.random.randint(low, high) for _ in range(count)]

    def size(self, fixed=False, among=_SIZES):
        if fixed or not self.maybe(self.varying):
            return self.pick(*among)
        sizes = [self.pick(*among) for _ in range(SIZE_SETS)]
        if self.maybe(0.04):
            sizes[-1] = 0
        return _size(sizes)

    def divisor(self, size):
        return self.pick(1, *(n for n in range(2, size + 1) if size % n == 0))

    def least(self, sizes):
        return _size([min(size_at(size, n) for size in sizes) for n in range(SIZE_SETS)])

    def axis(self, x):
        return self.between(-x.rank if self.opset >= 11 else 0, x.rank - 1)

    def axes(self, rank, fewest=1):
        chosen = self.random.sample(range(rank), self.between(min(fewest, rank), rank))
        return [axis - rank if self.opset >= 11 and self.maybe(0.3) else axis for axis in chosen]

    def dtype(self, among=None):
        among = [dtype for dtype in among or self.rule.dtypes if dtype not in (*_SKIPPED_TYPES, *NIBBLES)]
        return "float32" if "float32" in among and self.maybe(0.4) else self.pick(*among)

    def first(self, low=0, high=4, *, fixed=(), dtypes=None, shape=None):
        """The graph's last tensor, or a new input, of this rank or range of ranks. `fixed` lists axes."""
        if self.last is None:
            rank = self.pick(self.between(low, high), self.between(min(max(low, 2), high), high))
            shape = shape or [self.size(axis in fixed or axis - rank in fixed) for axis in range(rank)]
            return self.operand(shape, self.dtype(dtypes), constant=False)
        x = self.last
        if not low <= x.rank <= high or x.dtype not in (dtypes or self.rule.dtypes):
            raise Misfit
        if not all(isinstance(x.shape[axis], int) for axis in fixed):
            raise Misfit
        return x

    def operand(self, shape, dtype, *, constant=None, fill=None):
        """A tensor that fits, a constant or a new input. `fill(rng, shape, sizes)` draws the values."""
        shape = tuple(shape)
        if dtype in _SKIPPED_TYPES:
            raise Misfit
        if any(math.prod(size_at(size, n) for size in shape) > MOST_ELEMENTS for n in range(SIZE_SETS)):
            raise Misfit
        fitting = [x for x in self.tensors.values() if (x.shape, x.dtype) == (shape, dtype)]
        if fitting and fill is None and constant is None and self.maybe(0.4):
            return self.pick(*fitting)
        own = np.random.default_rng(self.random.getrandbits(32))

        def array(style, rng, sizes):
            actual = tuple(size_at(size, sizes) for size in shape)
            if fill:
                return np.array(fill(rng, actual, sizes)).astype(dtype)
            return values.draw(style, rng, actual, dtype)

        if all(isinstance(size, int) for size in shape) and (self.maybe() if constant is None else constant):
            return self.constant(array(self.random.choices(values.STYLES, (7, 2, 1))[0], own, 0))
        tensor = self._new("x", dtype, shape)
        for feed, (style, sizes), seed in zip(self.feeds, FEEDS, self.shared_seeds, strict=True):
            feed[tensor.name] = array(style, own if seed is None else np.random.default_rng(seed), sizes)
        return tensor

    def partner(self, x, dtype=None, widens=True):
        """An operand that broadcasts with `x`."""
        shape = list(x.shape)
        if self.maybe():
            shape = [1 if self.maybe(0.3) else size for size in shape[self.between(0, x.rank) :]]
        elif widens and self.maybe(0.3):
            shape = [self.size() if size == 1 else size for size in shape]
        return self.operand(shape, dtype or x.dtype)

    def indices(self, shape, limit, dtype="int64", *, low=0, wraps=False, inclusive=False):
        def fill(rng, actual, sizes):
            high = size_at(limit, sizes) + inclusive
            return rng.integers(-high if wraps else low, max(high, low + 1), actual)

        return self.operand(shape, dtype, fill=fill, constant=None if isinstance(limit, int) else False)

    def uniform(self, shape, low, high, dtype="float32", constant=None):
        """Half of the time, multiples of an eighth of the range, which make ties."""

        def fill(rng, actual, _):
            shares = rng.random(actual) if rng.integers(2) else rng.integers(0, 9, actual) / 8
            return low + (high - low) * shares

        return self.operand(shape, dtype, fill=fill, constant=constant)

    def constant(self, value, dtype=None):
        array = np.array(value) if dtype is None else np.array(value).astype(dtype)
        tensor = self._new("c", array.dtype.name, array.shape)
        for holder in (self.constants, *self.feeds):
            holder[tensor.name] = array
        return tensor

    def node(self, *inputs, outputs=1, **attributes):
        """A node of the current rule. The attributes that are not given are drawn, or left out."""
        schema = schema_of(name_of(self.rule), self.opset)
        for name, choices in self.rule.attributes.items():
            choices = choices or _ATTRIBUTES.get(name)
            if name in attributes or not choices or (schema and name not in schema.attributes):
                continue
            if (schema and schema.attributes[name].required) or self.maybe(0.6):
                attributes[name] = self.pick(*choices)
        return self.add(name_of(self.rule), *inputs, outputs=outputs, **attributes)

    def add(self, op, *inputs, outputs=1, **attributes):
        """Returns the first output. An attribute that is an input at this opset becomes one."""
        inputs, attributes = self._for_opset(op, list(inputs), attributes)
        wanted = [True] * outputs if isinstance(outputs, int) else outputs
        names = [f"t{len(self.tensors)}_{n}".removesuffix("_0") * keep for n, keep in enumerate(wanted)]
        node = Node(op, tuple(inputs), tuple(names), attributes, self.opset)
        names = list(filter(None, names))
        for number, feed in enumerate(self.feeds):
            try:
                if not feed.keys() >= set(node.reads):
                    raise Rejected("an earlier node did not take this feed")
                results = node.run(node.operands(feed))
            except Rejected:
                if number < SIZE_SETS:
                    raise
                for name in names:
                    feed.pop(name, None)
                continue
            if max(array.size for array in results) > MOST_ELEMENTS:
                raise Misfit
            feed.update(zip(names, results, strict=True))
        for name in names:
            arrays = [feed[name] for feed in self.feeds[:SIZE_SETS]]
            if len({array.ndim for array in arrays}) > 1:
                raise Misfit
            shape = tuple(map(_size, zip(*(array.shape for array in arrays), strict=True)))
            self.tensors[name] = Tensor(name, arrays[0].dtype.name, shape)
        self.nodes.append(node)
        return self.tensors[names[0]]

    def _for_opset(self, op, inputs, attributes):
        schema = schema_of(op, self.opset)
        places = {each.name: place for place, each in enumerate(schema.inputs)} if schema else {}
        kept = {}
        for name, value in attributes.items():
            if value is None:
                continue
            if not schema or name in schema.attributes:
                kept[name] = value
            elif name in places:
                inputs += [None] * (places[name] + 1 - len(inputs))
                inputs[places[name]] = value if isinstance(value, Tensor) else self.constant(value)
        while inputs and inputs[-1] is None:
            inputs.pop()
        return inputs, kept

    def _new(self, prefix, dtype, shape):
        tensor = Tensor(f"{prefix}{len(self.tensors)}", dtype, tuple(shape))
        self.tensors[tensor.name] = tensor
        return tensor

    def attempt(self, rule, generator):
        """Adds the generator's nodes, or leaves the graph as it was."""
        self.rule, nodes, tensors = rule, list(self.nodes), dict(self.tensors)
        try:
            self.last = generator(self)
        except (Misfit, Rejected):
            self.nodes, self.tensors = nodes, tensors
            self.constants = {name: array for name, array in self.constants.items() if name in tensors}
            self.feeds = [{name: feed[name] for name in tensors if name in feed} for feed in self.feeds]
            return False
        return True


def _size(sizes):
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)
