"""Runs a case with its outputs bound over its inputs."""

from onnxruntime import OrtValue

from tests.fuzz.declared import differs


def changed_in_place(case, session, given, separate, names):
    """One of these outputs that differs from `separate`, the results of an ordinary call."""
    caches = {name for node in case.nodes if "GroupQueryAttention" in node.op for name in node.outputs[1:]}
    for name, (before, after) in _outputs_over_inputs(session, given, separate, names).items():
        expected = separate[case.outputs.index(name)]
        changed = differs(after, expected)
        if name in caches:  # As in ORT, its unused slots are cleared only when it is copied.
            changed &= (expected != 0) | differs(after, before)
        if changed.any():
            return name
    return None


def _outputs_over_inputs(session, given, separate, names):
    """For those that could lie over an input of their type and size, that memory before and after."""
    inputs = {value.name: given[value.name].copy() for value in session.get_inputs()}
    free, bound, binding = [x for x in inputs.values() if x.size], {}, session.io_binding()
    for output, y in zip(session.get_outputs(), separate, strict=True):
        fitting = [n for n, x in enumerate(free) if (x.dtype, x.size) == (y.dtype, y.size)]
        if fitting and output.name in names:
            bound[output.name] = free.pop(fitting[0]).reshape(y.shape)
            binding.bind_ortvalue_output(output.name, OrtValue.ortvalue_from_numpy(bound[output.name]))
        else:
            binding.bind_output(output.name)
    before = {name: y.copy() for name, y in bound.items()}
    if bound:
        for name, x in inputs.items():
            binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(x))
        session.run_with_iobinding(binding)
    return {name: (before[name], y) for name, y in bound.items()}
