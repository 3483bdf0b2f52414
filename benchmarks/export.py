"""Export a model from the hub with PyTorch's default exporter. Only this module needs torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers


def export(
    repository: str,
    model_class: str,
    example: Mapping[str, Any],
    dynamic_axes: Mapping[str, Mapping[int, str]],
    destination: Path,
) -> None:
    """Write one ONNX file that takes the inputs of `example` and gives `logits`."""
    model = getattr(transformers, model_class).from_pretrained(repository).eval()
    model.config.use_cache = False  # Otherwise a decoder returns its KV cache too.
    torch.onnx.export(
        model,
        (),
        destination,
        kwargs={name: torch.from_numpy(array) for name, array in example.items()},
        output_names=["logits"],
        dynamic_shapes={name: dict(axes) for name, axes in dynamic_axes.items()},
        external_data=False,
        verbose=False,
    )
