"""Ops that take an image apart into windows, or put one together from them."""

import numpy as np

from tests.fuzz.generators.registry import generates


def _window(g, image):
    """A kernel, the attributes that slide it over an image of these sizes, and its places."""
    kernel, strides, dilations, pads = (
        g.between(1, 2, 2),
        g.between(1, 2, 2),
        g.between(1, 2, 2),
        g.between(0, 1, 4),
    )
    room = np.add(image, pads[:2]) + pads[2:] - np.multiply(dilations, np.subtract(kernel, 1)) - 1
    return kernel, {"strides": strides, "dilations": dilations, "pads": pads}, (room // strides + 1).tolist()


@generates("Col2Im")
def columns_to_image(g):
    image = g.between(3, 7, 2)
    kernel, sliding, places = _window(g, image)
    x = g.first(3, 3, shape=[g.size(), g.between(1, 3) * kernel[0] * kernel[1], places[0] * places[1]])
    return g.node(x, g.constant(image), g.constant(kernel), **sliding)


@generates("DeformConv")
def deformable_conv(g):
    x = g.first(4, 4, fixed=[1, 2, 3], shape=[g.size(), g.pick(2, 4, 6), *g.between(3, 6, 2)])
    kernel, sliding, places = _window(g, x.shape[2:])
    group, offset_group = g.divisor(x.shape[1]), g.divisor(x.shape[1])
    filters, taps = group * g.between(1, 3), offset_group * kernel[0] * kernel[1]
    places = [max(size, 1) for size in places]
    return g.node(
        x,
        g.uniform([filters, x.shape[1] // group, *kernel], -1, 1, x.dtype),
        g.uniform([x.shape[0], 2 * taps, *places], -2, 2, x.dtype),
        g.optional(g.uniform([filters], -1, 1, x.dtype)),
        g.optional(g.uniform([x.shape[0], taps, *places], 0, 1, x.dtype)),
        group=group,
        offset_group=offset_group,
        **sliding,
    )


@generates("MaxUnpool")
def max_unpool(g):
    x = g.first(3, 4)
    kernel, strides = g.between(2, 3, x.rank - 2), g.between(1, 2, x.rank - 2)
    return g.node(x, g.indices(x.shape, x.shape[-1]), kernel_shape=kernel, strides=strides)
