"""What the first half hands to the second: a folder with an index, which travels as one archive."""

import argparse
import json
import lzma
import shutil
import tarfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

MODELS = ("minilm", "distilbert", "bert", "vit", "resnet50")
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8")
BATCHES = (1, 32)
DECODER = "decoder"  # the folder of its artifact
INDEX_FILE = "bundle.json"
ORIGINAL_FILE = "original.onnx"
WEIGHTS_FILE = "original.data"
VECTORS_FILE = "vectors.npz"


@dataclass(frozen=True)
class Original:
    """A model as ONNX Runtime and PyTorch run it. Like every entry, it lies in the folder of its name."""

    name: str
    inputs: Mapping[str, list[int]]  # their shapes, less the batch
    weights: list[tuple[int, list[int]]]  # offsets and shapes in WEIGHTS_FILE, in order of use

    def feeds(self, batch: int, seed: int) -> Arrays:
        random = np.random.default_rng(seed)
        if "pixel_values" in self.inputs:
            # Images of pure noise would all give much the same logits.
            shape = (batch, *self.inputs["pixel_values"])
            tint, contrast = random.normal(size=(batch, 3, 1, 1)), random.uniform(0.2, 1, (batch, 3, 1, 1))
            return {"pixel_values": (tint + contrast * random.normal(size=shape)).astype(np.float32)}
        (length,), (vocabulary, _) = self.inputs["input_ids"], self.weights[0][1]
        # Rows end in padding, so that a mishandled mask shows.
        used = random.integers(length // 2, length, size=(batch, 1))
        feeds = {
            "input_ids": random.integers(vocabulary, size=(batch, length)),
            "attention_mask": np.arange(length) < used,
            "token_type_ids": np.arange(length) >= used // 2,
        }
        return {name: feeds[name].astype(np.int64) for name in self.inputs}

    def read_weights(self, root: Path) -> list[NDArray[np.float32]]:
        path = root / self.name / WEIGHTS_FILE
        return [
            np.fromfile(path, np.float32, int(np.prod(shape)), offset=offset).reshape(shape)
            for offset, shape in self.weights
        ]


@dataclass(frozen=True)
class Variant:
    """An artifact of an original."""

    model: str
    precision: str
    batch: int

    @property
    def name(self) -> str:
        return f"{self.model}-{self.precision}-{self.batch}"


@dataclass(frozen=True)
class NodeCase:
    """An artifact of one of ONNX's node cases, with its VECTORS_FILE and the suite's tolerance."""

    name: str
    rtol: float
    atol: float


@dataclass(frozen=True)
class Index:
    originals: list[Original]
    variants: list[Variant]
    cases: list[NodeCase]

    def original_of(self, variant: Variant) -> Original:
        return next(original for original in self.originals if original.name == variant.model)

    def write(self, root: Path) -> None:
        (root / INDEX_FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, root: Path) -> Self:
        fields = json.loads((root / INDEX_FILE).read_bytes())
        return cls(
            [Original(**each) for each in fields["originals"]],
            [Variant(**each) for each in fields["variants"]],
            [NodeCase(**each) for each in fields["cases"]],
        )


def save_vectors(path: Path, feeds: Arrays, expected: Arrays) -> None:
    arrays = {f"in:{name}": x for name, x in feeds.items()} | {f"out:{n}": x for n, x in expected.items()}
    np.savez(path, allow_pickle=False, **arrays)


def load_vectors(path: Path) -> tuple[Arrays, Arrays]:
    with np.load(path) as arrays:
        feeds, expected = (
            {key.removeprefix(side): arrays[key] for key in arrays if key.startswith(side)}
            for side in ("in:", "out:")
        )
    return feeds, expected


def pack(root: Path, archive: Path) -> None:
    # The fast match finder, with the longest matches and a window that spans a layer's weights.
    settings = {"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 32 << 20, "nice_len": 273, "depth": 8}
    with lzma.open(archive, "wb", filters=[settings]) as stream, tarfile.open(None, "w|", stream) as tar:
        for path in sorted(root.iterdir()):
            tar.add(path, path.name)


def unpack(archive: Path, root: Path, wanted: Callable[[str], bool]) -> None:
    """The entries whose names are `wanted`."""
    with tarfile.open(archive, "r:xz") as tar:
        for member in tar:
            path = root / member.name
            if not path.resolve().is_relative_to(root.resolve()):
                raise SystemExit(f"{archive} is not a bundle: {member.name!r} lies outside it.")
            if (
                member.isfile()
                and wanted(member.name.partition("/")[0])
                and (data := tar.extractfile(member))
            ):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(data, file, 1 << 20)


def add_selection_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES)


def selected_variants(settings: argparse.Namespace) -> list[Variant]:
    return [
        Variant(model, precision, batch)
        for model in settings.models
        for precision in settings.precisions
        for batch in settings.batches
    ]
