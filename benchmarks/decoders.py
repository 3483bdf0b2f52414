"""Race small language models in int4 through stock ONNX Runtime GenAI, beside the original and llama.cpp."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import llama_cpp
from benchmarks.language_models import CONFIG_FILE, FAMILIES, REPOSITORY, build_original
from benchmarks.measure import print_table
from kiln.artifact import REPORT_FILE
from kiln.compiler.measure.roofs import measure_roofs
from kiln.spec.report import Report
from kiln.target import canonical_target, processor_name, resolve_target, targets_in

MOST_DIVERGENCE = 0.02
QUESTION = "<|im_start|>user\nHow is a clay pot made?<|im_end|>\n<|im_start|>assistant\n"
_FILLER = "A kiln is an oven that is hot enough to turn clay into pottery. "

Rates = tuple[float, float]  # tokens a second in prefill and in decoding


def _decoder(folder: Path) -> Any:
    return json.loads((folder / CONFIG_FILE).read_bytes())["model"]["decoder"]


class GenAI:
    def __init__(self, folder: Path, threads: int) -> None:
        import onnxruntime_genai

        self._library = onnxruntime_genai
        config = onnxruntime_genai.Config(str(folder))
        config.overlay(
            json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}})
        )
        # GenAI cuts a window's cache to the longest text, and ORT then refuses it.
        self._window = _decoder(folder).get("sliding_window", {}).get("window_size", 0)
        self._model = onnxruntime_genai.Model(config)
        self.tokenizer = onnxruntime_genai.Tokenizer(self._model)

    def _generator(self, length: int) -> Any:
        settings = self._library.GeneratorParams(self._model)
        settings.set_search_options(
            do_sample=False, min_length=length + 1, max_length=max(length + 2, self._window)
        )
        return self._library.Generator(self._model, settings)

    def rates(self, prompt: Sequence[int], new: int) -> Rates:
        generator = self._generator(len(prompt) + new)
        time.sleep(0.2)  # for the other side's threads to stop spinning
        started = time.perf_counter()
        generator.append_tokens(prompt)
        generator.generate_next_token()  # from the prompt's logits
        prefilled = time.perf_counter()
        for _ in range(new):
            generator.generate_next_token()
        return len(prompt) / (prefilled - started), new / (time.perf_counter() - prefilled)

    def follow(
        self, prompt: Sequence[int], new: int, forced: Sequence[int] = ()
    ) -> tuple[list[int], NDArray[Any]]:
        """Each step's token, which is the likeliest unless it is forced, and its log-probabilities."""
        generator, tokens, logits = self._generator(len(prompt) + new), list[int](), []
        for step in range(new):
            generator.append_tokens(tokens[-1:] or prompt)
            logits.append(np.asarray(generator.get_logits(), np.float64)[0, -1])
            tokens.append(forced[step] if forced else int(logits[-1].argmax()))
        return tokens, np.array(logits) - np.logaddexp.reduce(logits, 1, keepdims=True)


def compile_folder(original: Path, out: Path, target: str, threads: int) -> Report:
    command = [sys.executable, "-m", "kiln", "compile", str(original), "-o", str(out)]
    subprocess.run([*command, "--target", target, "--threads", str(threads)], check=True)
    return Report.model_validate_json((out / REPORT_FILE).read_bytes())


def divergence(original: GenAI, artifact: GenAI, new: int) -> float:
    """The mean KL divergence from the original, along the text that the original writes."""
    prompt = original.tokenizer.encode(QUESTION).tolist()
    tokens, expected = original.follow(prompt, new)
    _, actual = artifact.follow(prompt, new, tokens)
    print(f"\nThe artifact writes: {artifact.tokenizer.decode(artifact.follow(prompt, new)[0])!r}")
    return float((np.exp(expected) * (expected - actual)).sum(1).mean())


def race(sides: dict[str, Callable[[], Rates]], rounds: int) -> dict[str, list[Rates]]:
    """The first round warms up. The order turns around in every other."""
    results: dict[str, list[Rates]] = {name: [] for name in sides}
    for nth in range(rounds + 1):
        for name in list(sides)[:: (-1) ** nth]:
            results[name].append(sides[name]())
    return {name: rates[1:] for name, rates in results.items()}


def _row(name: str, rates: Sequence[Rates], ours: Sequence[Rates]) -> dict[str, str]:
    cells = {"": name}
    for phase, title in enumerate(("prefill", "decode")):
        ratio = statistics.median(a[phase] / b[phase] for a, b in zip(ours, rates, strict=True))
        cells[f"{title} tokens/s"] = f"{statistics.median(each[phase] for each in rates):.0f}"
        cells[f"Kiln's {title}"] = f"{ratio:.2f}x" if rates is not ours else ""
    return cells


def _step_bytes(original: Path, out: Path, length: int) -> int:
    """A step reads the weights, and the valid part of the float32 cache."""
    decoder = _decoder(original)
    row = 2 * 4 * decoder["num_hidden_layers"] * decoder["num_key_value_heads"] * decoder["head_size"]
    return int(sum(path.stat().st_size for path in out.glob("model.onnx*")) + row * length)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoders", description=__doc__)
    add = parser.add_argument
    add("--model", action="append", help=f"a repository on huggingface.co, or one of {', '.join(FAMILIES)}")
    add("--threads", type=int, default=2)
    add("--prompt", type=int, default=256, help="its length in tokens (default: 256)")
    add("--new", type=int, default=48, help="the tokens to generate (default: 48)")
    add("--rounds", type=int, default=7)
    add("--target", default="cpu")
    add("--no-llama-cpp", action="store_true", help="building it takes some minutes, once")
    settings = parser.parse_args()
    distances = [_benchmark(model, settings) for model in settings.model or (REPOSITORY, *FAMILIES)]
    return 0 if max(distances) < MOST_DIVERGENCE else 1


def _benchmark(model: str, settings: argparse.Namespace) -> float:
    """Prints its table, and returns its divergence. Only a published model also runs in llama.cpp."""
    original, threads = build_original(model), settings.threads
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        report = compile_folder(original, out, settings.target, threads)
        theirs, ours = GenAI(original, threads), GenAI(out, threads)
        distance = divergence(theirs, ours, settings.new)
        prompt = theirs.tokenizer.encode(_FILLER * settings.prompt).tolist()[: settings.prompt]
        sides = {
            name: partial(side.rates, prompt, settings.new)
            for name, side in (("Kiln", ours), ("GenAI", theirs))
        }
        if not settings.no_llama_cpp and model not in FAMILIES:
            from huggingface_hub import snapshot_download

            checkpoint = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
            only_avx2 = settings.target == "x86-64-v3"
            gguf = llama_cpp.in_q4_0(
                checkpoint, original.with_name(f"{original.name}.gguf"), threads, only_avx2=only_avx2
            )
            sides["llama.cpp"] = partial(
                llama_cpp.tokens_per_second, gguf, settings.prompt, settings.new, threads, only_avx2=only_avx2
            )
        results = race(dict(sides), settings.rounds)
        step_bytes = _step_bytes(original, out, settings.prompt + settings.new // 2)
    print(
        f"\n{model} on {processor_name()}, {threads} threads: "
        f"{len(report.partitions)} partition(s), KL {distance:.4f}\n"
    )
    print_table(_row(name, rates, results["Kiln"]) for name, rates in results.items())
    if model not in FAMILIES:  # Their steps read only some of the weights and of the cache.
        read = step_bytes * statistics.median(decode for _, decode in results["Kiln"])
        _, roof = measure_roofs(resolve_target(targets_in(canonical_target(settings.target))[-1]), threads)
        print(f"\nDecoding reads {read / 1e9:.1f} GB/s, {read / roof:.0%} of the {roof / 1e9:.1f} GB/s roof")
    return distance


if __name__ == "__main__":
    raise SystemExit(main())
