"""A folder's own tokenizer, with the settings that Transformers would give it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typing_extensions import Self

from kiln.base.errors import InvalidSamplesError, KilnError, quote
from kiln.spec.hints import Extent

_LONGEST = 2048  # tokens, where nothing sets a lower limit


@dataclass(frozen=True)
class Tokenizer:
    backend: Any
    length: Extent  # of a batch
    pad_id: int
    pads_left: bool

    @classmethod
    def nearest(cls, model_folder: Path, root: Path, length: Extent) -> Self:
        """In the model's folder, or else in the closest above it."""
        folders = (each for each in (model_folder, *model_folder.parents) if each.is_relative_to(root))
        folder = next((each for each in folders if any(each.glob("tokenizer*.json"))), None)
        if folder is None:
            raise InvalidSamplesError(
                "A sample is text, but the folder has no tokenizer.json. Give the folder that has the "
                "tokenizer too, or send .npz files."
            )
        try:
            return cls._read(folder, length)
        except ImportError as error:
            raise KilnError(
                f"Text samples need {error.name} for this folder. Run: pip install {error.name}",
                code="invalid_request",
            ) from None
        except Exception as error:  # The tokenizers package raises plain Exception.
            raise InvalidSamplesError(
                f"The folder's tokenizer cannot be read: {quote(str(error), 300)}."
            ) from None

    @classmethod
    def _read(cls, folder: Path, length: Extent) -> Self:
        import tokenizers

        config = _settings(folder / "tokenizer_config.json")
        limits = (
            config.get("model_max_length"),
            _settings(folder / "config.json").get("max_position_embeddings"),
            _settings(folder / "sentence_bert_config.json").get("max_seq_length"),
        )
        longest = int(min(_LONGEST, length.max, *filter(None, limits)))
        truncation = {"max_length": longest, "direction": "Right", "strategy": "LongestFirst", "stride": 0}
        definition = _definition(folder) | {"padding": None, "truncation": truncation}
        backend: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
        if hasattr(backend, "compile"):  # From 1.0 on. Optimum holds the package below that.
            backend = backend.compile()
        pad = config.get("pad_token") or ""
        pad_id = backend.token_to_id(pad["content"] if isinstance(pad, dict) else pad) or 0
        return cls(backend, length, pad_id, config.get("padding_side") == "left")

    def encode(self, lines: Sequence[tuple[str, ...]]) -> dict[str, list[list[int]]]:
        """Padded rows, under the names that Transformers gives them."""
        encodings = self.backend.encode_batch([line if len(line) > 1 else line[0] for line in lines])
        length = self.length.nearest(max(len(each.ids) for each in encodings))

        def padded(row: Sequence[int], value: int = 0) -> list[int]:
            padding = [value] * (length - len(row))
            return [*padding, *row] if self.pads_left else [*row, *padding]

        return {
            "input_ids": [padded(each.ids, self.pad_id) for each in encodings],
            "attention_mask": [padded(each.attention_mask) for each in encodings],
            "token_type_ids": [padded(each.type_ids) for each in encodings],
        }


def _definition(folder: Path) -> dict[str, Any]:
    """Only Transformers can make one from an older vocabulary."""
    if definition := _settings(folder / "tokenizer.json"):
        return definition
    import transformers

    converted = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return dict(json.loads(converted.backend_tokenizer.to_str()))


def _settings(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}
