"""Load graphs from ONNX's text syntax, and hold what was derived against what ORT really computes."""

import numpy as np
import onnx
import onnx_ir as ir

from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.ir.dims import evaluate
from kiln.spec.hints import parse_hints
from kiln.spec.options import Options


def parse(text, *, opset=20, ir_version=9, **initializers):
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> {text}")
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def load(model, folder, hints=None, **options):
    path = folder / "model.onnx"
    onnx.save(parse(model) if isinstance(model, str) else model, path)
    return load_graph(path, parse_hints(hints), Options(**options))


def values(graph):
    return {value.name: value for node in graph.outer_nodes for value in node.outputs if value}


def fresh_symbols(graph):
    return [symbol for symbol, source in graph.symbols.items() if source.value.producer]


def spelled(value):
    return [str(size) for size in value.shape]


def feeds_at(graph, **sizes):
    usual = {symbol: sizes.get(symbol.name, size) for symbol, size in graph.usual.items()}
    return {
        value.name: np.ones([evaluate(size, usual) for size in value.shape], value.dtype)
        for value in graph.inputs
    }


def run_everything(graph, feeds):
    model = ir.to_proto(graph.source)
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in values(graph))
    results = open_session(model.SerializeToString(), optimize=False).run(None, feeds)
    return feeds | dict(zip(values(graph), results, strict=True))


def assert_agrees_with_ort(graph, real):
    sizes = {symbol: real[at.value.name].shape[at.axis] for symbol, at in graph.symbols.items()}
    for name, value in values(graph).items():
        if value.shape is not None:
            assert tuple(evaluate(size, sizes) for size in value.shape) == real[name].shape, name
            assert value.dtype == real[name].dtype.name, name
        if value.constant is not None:
            np.testing.assert_array_equal(value.constant, real[name], strict=True, err_msg=name)
        if value.sizes is not None:
            assert value.sizes.shape == real[name].shape, name
            assert [evaluate(size, sizes) for size in value.sizes.flat] == list(real[name].flat), name
