"""A generated graph with its feeds, and ONNX Runtime's answers for it, whole or node by node."""

import random
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kiln.compiler.frontend.ort.sessions import open_session


class Rejected(Exception):
    """ORT does not take this graph or these values."""


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple  # a size that varies is a tuple, with its value in each set of sizes

    @property
    def rank(self):
        return len(self.shape)


@dataclass(frozen=True, eq=False)
class Node:
    op: str  # with its domain, if it has one
    inputs: tuple  # of Tensor, or None where one is left out
    outputs: tuple  # of names
    attributes: dict
    opset: int

    @property
    def reads(self):
        return [tensor.name for tensor in self.inputs if tensor]

    @property
    def proto(self):
        domain, _, op_type = self.op.rpartition(".")
        names = [tensor.name if tensor else "" for tensor in self.inputs]
        return helper.make_node(op_type, names, self.outputs, domain=domain, **self.attributes)

    def operands(self, values):
        return [values[tensor.name] if tensor else None for tensor in self.inputs]

    def run(self, operands):
        """The node alone, in ORT."""
        if self.op in ("Div", "Mod") and operands[0].dtype.kind in "iu" and _traps(*operands):
            raise Rejected("the division would kill the process")
        feed = {f"x{n}": np.asarray(array) for n, array in enumerate(operands) if array is not None}
        try:
            return self._session.run(None, feed)
        except Exception as error:  # ORT's errors share no narrower base.
            raise Rejected(str(error)) from None

    @cached_property
    def widened(self):
        """The node on float32 in place of float16."""
        inputs = (replace(x, dtype="float32") if x and x.dtype == "float16" else x for x in self.inputs)
        return replace(self, inputs=tuple(inputs))

    @cached_property
    def _session(self):
        proto = self.proto
        proto.input[:] = [f"x{n}" if tensor else "" for n, tensor in enumerate(self.inputs)]
        inputs = [_declared(f"x{n}", x.dtype, self._shape(x)) for n, x in enumerate(self.inputs) if x]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs if name]
        model = _model(helper.make_graph([proto], "g", inputs, outputs), self.opset)
        return open_session(model.SerializeToString(), optimize=False)

    def _shape(self, tensor):
        """ORT has no kernel for some ops, and needs their inputs' shapes to expand their definitions."""
        if self.op not in ("CausalConvWithState", "LinearAttention"):
            return None
        return [size if isinstance(size, int) else None for size in tensor.shape]

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "_session"}


@dataclass(frozen=True, eq=False)
class Case:
    seed: int
    nodes: tuple
    outputs: tuple  # of names
    tensors: dict
    constants: dict
    feeds: tuple = field(repr=False)  # each has ORT's value of every tensor, so any can become an input

    @property
    def inputs(self):
        made = {name for node in self.nodes for name in node.outputs} | set(self.constants)
        return list(dict.fromkeys(name for node in self.nodes for name in node.reads if name not in made))

    def given(self, feed):
        return {name: feed[name] for name in self.inputs}

    def only(self, nodes, outputs):
        """Those of `nodes` that the outputs need. What other nodes made becomes an input."""
        needed, live = set(outputs), []
        for node in reversed(nodes):
            if needed.intersection(node.outputs):
                live.insert(0, node)
                needed.update(node.reads)
        return replace(self, nodes=tuple(live), outputs=tuple(outputs))

    @cached_property
    def model(self):
        """For Kiln. In a third of the cases, all sizes that vary have one name, as in careless exports."""
        return self._model(shares_name=random.Random(f"names {self.seed}").random() < 1 / 3)

    def _model(self, shares_name):
        symbols = {}

        def named(size):
            # Graphs that share a library must not share a symbol.
            name = f"N{0 if shares_name else len(symbols)}_{self.seed}"
            return size if isinstance(size, int) else symbols.setdefault(size, name)

        inputs, outputs = ([self.tensors[name] for name in names] for names in (self.inputs, self.outputs))
        read = {name for node in self.nodes for name in node.reads}
        graph = helper.make_graph(
            [node.proto for node in self.nodes],
            "g",
            [_declared(x.name, x.dtype, list(map(named, x.shape))) for x in inputs],
            [_declared(y.name, y.dtype, [None] * y.rank) for y in outputs],
            [numpy_helper.from_array(array, name) for name, array in self.constants.items() if name in read],
        )
        return _model(graph, self.nodes[0].opset)

    def session(self, optimize=True):
        model = self._model(shares_name=False)  # ORT reuses buffers by the names of their sizes.
        try:
            return open_session(model.SerializeToString(), optimize=optimize, exact=optimize)
        except Exception as error:
            raise Rejected(str(error)) from None

    def text(self):
        """In ONNX's text syntax, which `onnx.parser.parse_model` reads."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        return onnx.printer.to_text(model)


def ops(standard, microsoft=""):
    """The full names of the ops that two strings list."""
    return frozenset([*standard.split(), *(f"com.microsoft.{op}" for op in microsoft.split())])


def _traps(x, y):
    return not y.all() or (x.dtype.kind == "i" and ((x == np.iinfo(x.dtype).min) & (y == -1)).any())


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declared(name, dtype, shape):
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def _model(graph, opset):
    imports = [helper.make_opsetid("", opset)]
    version = max(helper.find_min_ir_version_for(imports), 9)
    domains = dict.fromkeys((node.domain for node in graph.node if node.domain), 1)
    domains |= {node.domain: 5 for node in graph.node if node.op_type == "TreeEnsemble"}
    imports += [helper.make_opsetid(*each) for each in domains.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=version)
