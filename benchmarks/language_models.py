"""Language models as GenAI's builder writes them: published ones, and a small one of each family."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.zoo import CACHE_DIR

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG_FILE = "genai_config.json"
# About SmolLM2's size, and with its tokenizer. Heads, windows and the order of layers are each family's own.
_SIZES = {"vocab_size": 49152, "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8}
_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def _qwen3_5(library: Any) -> Any:
    rotation = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "rope_parameters": {**rotation, "mrope_section": [11, 11, 10], "mrope_interleaved": True},
    }
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 768}
    config = library.Qwen3_5Config(text_config=_SIZES | _TOKENS | text, vision_config=vision)
    return library.Qwen3_5ForConditionalGeneration(config)


def _gemma2(library: Any) -> Any:
    # A window shorter than the prompt, so that the cache evicts.
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 128}
    return library.Gemma2ForCausalLM(library.Gemma2Config(**_SIZES, **_TOKENS, **heads))


def _lfm2_moe(library: Any) -> Any:
    layers = {
        "num_attention_heads": 12,
        "num_key_value_heads": 3,
        "moe_intermediate_size": 512,
        "layer_types": ["conv", "conv", "full_attention", "conv"] * 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }
    return library.Lfm2MoeForCausalLM(library.Lfm2MoeConfig(**_SIZES, **_TOKENS, **layers))


FAMILIES: dict[str, Callable[[Any], Any]] = {"qwen3.5": _qwen3_5, "gemma2": _gemma2, "lfm2-moe": _lfm2_moe}


def build_original(model: str = REPOSITORY, provider: str = "cpu") -> Path:
    """The folder of a family, with seeded random weights, or of a repository on huggingface.co."""
    folder = CACHE_DIR / f"{model.rpartition('/')[2]}-int4{'' if provider == 'cpu' else f'-{provider}'}"
    if not (folder / CONFIG_FILE).exists():
        with tempfile.TemporaryDirectory() as scratch:
            source = ["-i", _checkpoint(model, scratch)] if model in FAMILIES else ["-m", model]
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", *source, "-c", scratch]
            options = ["-o", str(folder), "-p", "int4", "-e", provider]
            extras = ["--extra_options", "hf_token=false", "exclude_embeds=false"]
            subprocess.run([*builder, *options, *extras], check=True, stdout=subprocess.DEVNULL)
            if (
                model in FAMILIES
            ):  # The builder renames the tokenizer after the family, which GenAI may refuse.
                shutil.copy(Path(scratch, "tokenizer_config.json"), folder)
    return folder


def _checkpoint(family: str, folder: str) -> str:
    import torch
    import transformers

    torch.manual_seed(0)
    FAMILIES[family](transformers).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(REPOSITORY).save_pretrained(folder)
    return folder
