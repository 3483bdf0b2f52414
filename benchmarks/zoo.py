"""The models that Kiln is measured on. `python -m benchmarks.zoo [NAME...]` builds them into .cache/zoo."""

import argparse
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx
from numpy.typing import NDArray

from benchmarks import generated

CACHE_DIR = Path(__file__).resolve().parents[1] / ".cache" / "zoo"

Feeds = dict[str, NDArray[Any]]

_BATCH_RANGE = {"min": 1, "opt": 1, "max": 8}


class ZooError(Exception):
    """A model cannot be built here."""


@dataclass(frozen=True)
class Tokens:
    """The inputs of a text model."""

    vocabulary: int
    names: tuple[str, ...] = ("input_ids", "attention_mask")

    axes: ClassVar[Mapping[int, str]] = {0: "batch_size", 1: "sequence_length"}
    usual: ClassVar[Mapping[str, int]] = {"batch_size": 1, "sequence_length": 128}
    ranges: ClassVar[Mapping[str, object]] = {
        "batch_size": _BATCH_RANGE,
        "sequence_length": {"min": 1, "opt": 128, "max": 512},
    }

    def generate(self, rng: np.random.Generator, batch_size: int, sequence_length: int) -> Feeds:
        shape = (batch_size, sequence_length)
        positions = np.arange(sequence_length)
        # Rows end in padding, as a tokenizer's batches do, so that a mishandled mask shows.
        lengths = rng.integers((sequence_length + 1) // 2, max(sequence_length, 2), size=(batch_size, 1))
        feeds = {
            "input_ids": rng.integers(self.vocabulary, size=shape),
            "attention_mask": positions < lengths,
            "token_type_ids": positions >= lengths // 2,
        }
        return {name: feeds[name].astype(np.int64) for name in self.names}


@dataclass(frozen=True)
class Images:
    """The input of an image model."""

    side: int = 224
    names: tuple[str, ...] = ("pixel_values",)

    axes: ClassVar[Mapping[int, str]] = {0: "batch_size"}
    usual: ClassVar[Mapping[str, int]] = {"batch_size": 1}
    ranges: ClassVar[Mapping[str, object]] = {"batch_size": _BATCH_RANGE}

    def generate(self, rng: np.random.Generator, batch_size: int) -> Feeds:
        shape = (batch_size, 3, self.side, self.side)
        return {name: rng.standard_normal(shape, dtype=np.float32) for name in self.names}


@dataclass(frozen=True)
class Features:
    """The inputs of a tabular model: dense features, and a bag of ids for each embedding table."""

    width: int
    tables: int = 0

    axes: ClassVar[Mapping[int, str]] = Images.axes
    usual: ClassVar[Mapping[str, int]] = Images.usual
    ranges: ClassVar[Mapping[str, object]] = Images.ranges

    def generate(self, rng: np.random.Generator, batch_size: int) -> Feeds:
        bags = rng.integers(generated.TABLE_ROWS, size=(self.tables, batch_size, generated.BAG))
        dense = rng.standard_normal((batch_size, self.width), dtype=np.float32)
        return {"dense": dense} | {f"ids{table}": bag for table, bag in enumerate(bags)}


@dataclass(frozen=True)
class Frames:
    """The input of a recurrent model, time first."""

    width: int

    axes: ClassVar[Mapping[int, str]] = {0: "sequence_length", 1: "batch_size"}
    usual: ClassVar[Mapping[str, int]] = {"batch_size": 1, "sequence_length": 100}
    ranges: ClassVar[Mapping[str, object]] = {
        "batch_size": _BATCH_RANGE,
        "sequence_length": {"min": 1, "opt": 100, "max": 512},
    }

    def generate(self, rng: np.random.Generator, batch_size: int, sequence_length: int) -> Feeds:
        return {"frames": rng.standard_normal((sequence_length, batch_size, self.width), dtype=np.float32)}


@dataclass(frozen=True)
class ZooModel:
    """An ONNX file on the hub, weights there to export with a transformers class, or a generator."""

    name: str
    repository: str
    signature: Tokens | Images | Features | Frames
    published_file: str = ""
    model_class: str = ""
    generator: Callable[[int], onnx.ModelProto] | None = None
    quantised_from: str = ""  # the name of its fp32 twin

    @property
    def counts_in_mean(self) -> bool:
        """The geometric mean is that of the real fp32 models."""
        return self.generator is None and not self.quantised_from

    @property
    def fixed_hints(self) -> dict[str, object]:
        return dict(self.signature.usual)

    @property
    def ranged_hints(self) -> dict[str, object]:
        return dict(self.signature.ranges)

    def sizes(self, changed: Mapping[str, int]) -> dict[str, int]:
        return {name: changed.get(name, usual) for name, usual in self.signature.usual.items()}

    def inputs(self, *, seed: int = 0, **sizes: int) -> Feeds:
        """Seeded inputs at the usual shape, or with `batch_size` or `sequence_length` changed."""
        return self.signature.generate(np.random.default_rng(seed), **{**self.signature.usual, **sizes})

    def timed_inputs(self, **sizes: int) -> Feeds:
        """Without padding, which Kiln would skip and its rivals would not."""
        feeds = self.inputs(**sizes)
        return {name: np.ones_like(x) if name == "attention_mask" else x for name, x in feeds.items()}

    def build(self, cache_dir: Path = CACHE_DIR) -> Path:
        """Return the ONNX file, fetching or exporting it on first use."""
        path = cache_dir / f"{self.name}.onnx"
        if path.exists():
            return path
        cache_dir.mkdir(parents=True, exist_ok=True)
        # By rename, so that an interrupted build never looks finished.
        with tempfile.TemporaryDirectory(dir=cache_dir) as scratch:
            partial = Path(scratch, path.name)
            try:
                self._write(partial)
            except ModuleNotFoundError as error:
                raise ZooError(
                    f"Building {self.name} needs {error.name}. Run: pip install -e '.[benchmark]'"
                ) from error
            partial.replace(path)
        return path

    def _write(self, path: Path) -> None:
        if self.generator:
            onnx.save(self.generator(0), path)
        elif self.published_file:
            from huggingface_hub import hf_hub_download

            shutil.copyfile(hf_hub_download(self.repository, self.published_file), path)
        else:
            from benchmarks.export import export

            # The exporter takes a size of 1 for a constant.
            example = self.inputs(batch_size=2)
            export(
                self.repository, self.model_class, example, dict.fromkeys(example, self.signature.axes), path
            )


_WORDPIECES = 30522

ZOO = {
    model.name: model
    for model in (
        ZooModel(
            "minilm",
            "Xenova/all-MiniLM-L6-v2",
            Tokens(_WORDPIECES, ("input_ids", "attention_mask", "token_type_ids")),
            published_file="onnx/model.onnx",
        ),
        ZooModel("resnet50", "microsoft/resnet-50", Images(), model_class="AutoModelForImageClassification"),
        ZooModel(
            "vit", "google/vit-base-patch16-224", Images(), model_class="AutoModelForImageClassification"
        ),
        ZooModel(
            "distilbert",
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            Tokens(_WORDPIECES),
            model_class="AutoModelForSequenceClassification",
        ),
        ZooModel("distilgpt2", "distilbert/distilgpt2", Tokens(50257), model_class="AutoModelForCausalLM"),
        ZooModel(
            "minilm-int8",
            "Xenova/all-MiniLM-L6-v2",
            Tokens(_WORDPIECES, ("input_ids", "attention_mask", "token_type_ids")),
            published_file="onnx/model_quantized.onnx",
            quantised_from="minilm",
        ),
        ZooModel("mobilenet", "", Images(), generator=generated.mobilenet),
        ZooModel(
            "recommender",
            "",
            Features(generated.DENSE_FEATURES, generated.TABLES),
            generator=generated.recommender,
        ),
        ZooModel("mlp", "", Features(generated.MLP_WIDTHS[0]), generator=generated.mlp),
        ZooModel("lstm", "", Frames(generated.LSTM_WIDTH), generator=generated.lstm),
    )
}


def add_model_argument(parser: argparse.ArgumentParser, models: Mapping[str, object] = ZOO) -> None:
    """Add `models`: those named on the command line, or all of them."""

    def named(name: str) -> object:
        if name not in models:
            raise argparse.ArgumentTypeError(f"no model is called {name!r}; choose from {', '.join(models)}")
        return models[name]

    parser.add_argument(
        "models", nargs="*", type=named, default=list(models.values()), metavar="NAME", help=", ".join(models)
    )


def add_sizes_argument(parser: argparse.ArgumentParser) -> None:
    def sizes(text: str) -> dict[str, int]:
        return {name: int(size) for name, size in (item.split("=") for item in text.split(","))}

    parser.add_argument("--sizes", type=sizes, default={}, help="such as batch_size=8,sequence_length=37")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    add_model_argument(parser)
    for model in parser.parse_args(arguments).models:
        try:
            print(model.build(), flush=True)
        except ZooError as error:
            raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
