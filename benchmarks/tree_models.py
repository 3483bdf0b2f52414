"""Tree ensembles that are trained on a generated table, and converted with the usual converters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import onnx
import onnxmltools
import skl2onnx
import xgboost
from numpy.typing import NDArray
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import ensemble

from benchmarks.zoo import CACHE_DIR

INPUT = "x"
FEATURES, TRAINING_ROWS = 50, 20_000
_CATEGORICAL, _CATEGORIES = [46, 47, 48, 49], 24
_SHARE_MISSING = 0.05


@dataclass(frozen=True)
class TreeModel:
    name: str
    estimator: Callable[[], Any]
    classes: int = 0  # 0 for a regression
    is_messy: bool = False  # Its table has missing values, and columns of categories.

    def table(self, rows: int, seed: int) -> tuple[NDArray[np.float32], NDArray[Any]]:
        """Features and targets."""
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((rows, FEATURES), np.float32)
        y = np.sin(2 * x[:, :10]).sum(axis=1) + x[:, 10:30] @ np.linspace(-0.5, 0.5, 20) + x[:, 30] * x[:, 31]
        y += 0.3 * rng.standard_normal(rows)
        if self.is_messy:
            x[:, _CATEGORICAL] = rng.integers(_CATEGORIES, size=(rows, len(_CATEGORICAL)))
            y += np.sin(x[:, _CATEGORICAL] ** 2).sum(axis=1)
            x[rng.random(x.shape) < _SHARE_MISSING] = np.nan
        return x, np.digitize(
            y, np.quantile(y, np.arange(1, self.classes) / self.classes)
        ) if self.classes else y

    def build(self) -> Path:
        """The ONNX file. LightGBM's own lies beside it, ending in .txt."""
        path = CACHE_DIR / "trees" / f"{self.name}.onnx"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            settings = {"categorical_feature": _CATEGORICAL} if self.is_messy else {}
            trained = self.estimator().fit(*self.table(TRAINING_ROWS, seed=0), **settings)
            if isinstance(trained, lightgbm.LGBMModel):
                trained.booster_.save_model(path.with_suffix(".txt"))
            onnx.save(self._converted(trained), path.with_suffix(".partial"), format="protobuf")
            path.with_suffix(".partial").rename(path)
        return path

    def _converted(self, trained: Any) -> Any:
        """Without a ZipMap, whose dicts would take longer than the trees."""
        types = [(INPUT, FloatTensorType([None, FEATURES]))]
        if isinstance(trained, lightgbm.LGBMModel):
            return onnxmltools.convert_lightgbm(trained, initial_types=types, zipmap=False)
        if isinstance(trained, xgboost.XGBModel):
            return onnxmltools.convert_xgboost(trained, initial_types=types)
        types = [(INPUT, skl2onnx.common.data_types.FloatTensorType([None, FEATURES]))]
        return skl2onnx.to_onnx(
            trained, initial_types=types, options={"zipmap": False} if self.classes else None
        )


def _lightgbm(kind: Callable[..., Any], trees: int, leaves: int) -> Callable[[], Any]:
    return partial(kind, n_estimators=trees, num_leaves=leaves, random_state=0, verbose=-1)


_MODELS = (
    TreeModel("lightgbm", _lightgbm(lightgbm.LGBMClassifier, 300, 31), classes=2),
    TreeModel("lightgbm-255-leaves", _lightgbm(lightgbm.LGBMRegressor, 300, 255)),
    TreeModel("lightgbm-categories", _lightgbm(lightgbm.LGBMRegressor, 100, 15), is_messy=True),
    TreeModel("xgboost", partial(xgboost.XGBRegressor, n_estimators=300, max_depth=6)),
    TreeModel("xgboost-5-classes", partial(xgboost.XGBClassifier, n_estimators=400, max_depth=4), classes=5),
    TreeModel("random-forest", partial(ensemble.RandomForestClassifier, 100, random_state=0), classes=5),
)
TREE_MODELS = {model.name: model for model in _MODELS}
