"""The preprocessors and linear models of ai.onnx.ml, and determinants."""

from tests.fuzz.generators.registry import generates


def _numbers(g, count):
    return [g.random.uniform(-2, 2) for _ in range(count)]


@generates("ai.onnx.ml.Binarizer")
def binarizer(g):
    return g.node(g.first(1), threshold=g.pick(None, 0.5, -1.0))


@generates("ai.onnx.ml.Normalizer")
def normalizer(g):
    return g.node(g.first(1, 2), norm=g.pick("MAX", "L1", "L2"))


@generates("ai.onnx.ml.Scaler")
def scaler(g):
    x = g.first(1, 2, fixed=[-1])
    count = g.pick(1, x.shape[-1])
    return g.node(x, offset=_numbers(g, count), scale=_numbers(g, count))


@generates("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(g):
    x = g.first(1, 3)
    return g.node(x, g.indices([g.size()], x.shape[-1]))


@generates("ai.onnx.ml.LinearRegressor")
def linear_regressor(g):
    x, targets = g.first(1, 2, fixed=[-1]), g.between(1, 3)
    intercepts = g.optional(_numbers(g, targets))
    return g.node(x, coefficients=_numbers(g, targets * x.shape[-1]), intercepts=intercepts, targets=targets)


@generates("ai.onnx.ml.LinearClassifier")
def linear_classifier(g):
    x, classes = g.first(1, 2, fixed=[-1]), g.between(2, 5)
    return g.node(
        x,
        classlabels_ints=g.random.sample(range(-5, 20), classes),
        coefficients=_numbers(g, classes * x.shape[-1]),
        intercepts=_numbers(g, classes),
        outputs=2,
    )


@generates("Det")
def determinant(g):
    size = g.between(1, 4)
    return g.node(g.first(2, 3, fixed=[-2, -1], shape=[*[g.size()] * g.between(0, 1), size, size]))
