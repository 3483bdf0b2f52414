"""Runs a case with its outputs bound over its inputs."""

from onnxruntime import OrtValue


def outputs_over_inputs(session, given, separate, names):
    """By name, those of these outputs that could lie over an input of their type and size.

    `separate` has all outputs of an ordinary call, for their shapes.
    """
    inputs = {value.name: given[value.name].copy() for value in session.get_inputs()}
    free, bound, binding = [x for x in inputs.values() if x.size], {}, session.io_binding()
    for output, y in zip(session.get_outputs(), separate, strict=True):
        fitting = [n for n, x in enumerate(free) if (x.dtype, x.size) == (y.dtype, y.size)]
        if fitting and output.name in names:
            bound[output.name] = free.pop(fitting[0]).reshape(y.shape)
            binding.bind_ortvalue_output(output.name, OrtValue.ortvalue_from_numpy(bound[output.name]))
        else:
            binding.bind_output(output.name)
    if bound:
        for name, x in inputs.items():
            binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(x))
        session.run_with_iobinding(binding)
    return bound
