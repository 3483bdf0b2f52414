"""The libraries that people use, each on a compiled folder and on the original.

Each side runs in a process of its own, with the lines that docs/libraries.md gives.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.libraries.running import DOCS, SENTENCES, VOICE, lines, run, snapshot

pytestmark = pytest.mark.libraries


def compile_as_documented(heading, folder):
    """The folder then moves, so nothing can depend on where it was made."""
    (folder / "elsewhere").mkdir()
    for path in folder.glob("original*"):
        (folder / "elsewhere" / path.name).symlink_to(path)
    run("bash", "-ec", lines(heading, "sh"), cwd=folder / "elsewhere")
    (folder / "elsewhere/out").rename(folder / "out")
    print(run("kiln", "verify", "out", cwd=folder))
    reports = [json.loads(path.read_bytes()) for path in (folder / "out").rglob("*report.json")]
    assert reports and all(each["partitions"] and each["summary"]["compiled_share"] > 0.9 for each in reports)
    return len(reports)


def both_results(heading, folder, original, after):
    """`after` sets `result`. Kiln's kernels must run on the compiled folder, and only there."""
    results = []
    for side, place in (("theirs", original), ("ours", "out")):
        code = lines(heading, "python").replace('"out', f'"{place}')
        script = f"{code}\n{after}\nimport numpy\nnumpy.save('result.npy', result)"
        run(sys.executable, "-c", script, cwd=folder, KILN_PROFILE_FILE=str(folder / side))
        results.append(np.load(folder / "result.npy"))
    assert (folder / "ours").stat().st_size and not (folder / "theirs").exists()
    return results


def test_sentence_transformers(tmp_path):
    compile_as_documented("sentence-transformers", tmp_path)
    after = f"result = model.encode({SENTENCES})"
    theirs, ours = both_results(
        "sentence-transformers", tmp_path, "sentence-transformers/all-MiniLM-L6-v2", after
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def pairs_from_the_docs():
    """Each heading as a query, with its own first paragraph and seven from elsewhere."""
    pages = "".join(page.read_text(encoding="utf-8") for page in sorted(DOCS.glob("*.md")))
    found, random = re.findall(r"^#+ (.*)\n\n([A-Z].*)", pages, re.MULTILINE), np.random.default_rng(0)
    others = (random.choice([text for _, text in found], 7) for _ in found)
    return [
        (query, str(text)) for (query, own), more in zip(found, others, strict=True) for text in (own, *more)
    ]


def test_a_reranker_from_its_name_to_the_best_build(tmp_path):
    pairs = pairs_from_the_docs()
    (tmp_path / "pairs.txt").write_text("\n".join(map("\t".join, pairs[:128])), encoding="utf-8")
    run("bash", "-ec", lines("A reranker", "sh"), cwd=tmp_path)
    report = json.loads((tmp_path / "out/report.json").read_bytes())
    assert {"fp32", "int8"} <= {each["precision"] for each in report["candidates"]}
    after = f"result = model.predict({pairs[128:384]})"
    scores = both_results("A reranker", tmp_path, "cross-encoder/ms-marco-MiniLM-L6-v2", after)
    assert np.corrcoef([each.argsort().argsort() for each in scores])[0, 1] >= 0.99


def test_fastembed(tmp_path):
    compile_as_documented("fastembed", tmp_path)
    original = snapshot("Xenova/all-MiniLM-L6-v2", "*.json", "*.txt", "onnx/model.onnx")
    theirs, ours = both_results("fastembed", tmp_path, original, f"result = list(model.embed({SENTENCES}))")
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def speak(text):
    """At 16 kHz."""
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(
        next(Path(snapshot("rhasspy/piper-voices", f"{VOICE}/*.onnx*"), VOICE).glob("*.onnx"))
    )
    chunks = voice.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    sound = np.concatenate([chunk.audio_float_array for chunk in chunks])
    times = np.arange(0, len(sound), voice.config.sample_rate / 16_000)
    return np.interp(times, np.arange(len(sound)), sound).astype(np.float32)


def test_piper(tmp_path):
    compile_as_documented("Piper", tmp_path)
    original = f"{snapshot('rhasspy/piper-voices', f'{VOICE}/*.onnx*')}/{VOICE}"
    after = f"""from piper import SynthesisConfig
(chunk,) = voice.synthesize({SENTENCES[1]!r}, SynthesisConfig(noise_scale=0, noise_w_scale=0))
result = chunk.audio_float_array"""
    theirs, ours = both_results("Piper", tmp_path, original, after)
    assert len(theirs) > 20_000
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_optimum_transcribes_with_whisper(tmp_path):
    assert compile_as_documented("Optimum", tmp_path) == 2
    wanted = ("*.json", "*.txt", "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx")
    original = shutil.copytree(snapshot("Xenova/whisper-tiny", *wanted), tmp_path / "theirs_folder")
    np.save(tmp_path / "speech.npy", speak(SENTENCES[1]))
    after = """import numpy, transformers
processor = transformers.AutoProcessor.from_pretrained("out")
features = processor(numpy.load("speech.npy"), sampling_rate=16_000, return_tensors="pt").input_features
result = processor.batch_decode(model.generate(features), skip_special_tokens=True)"""
    theirs, ours = both_results("Optimum", tmp_path, original, after)
    assert "cool enough to handle" in theirs[0]
    assert ours == theirs


def test_genai(tmp_path):
    (tmp_path / "original").symlink_to(os.environ["GENAI_FOLDER"])
    compile_as_documented("ONNX Runtime GenAI", tmp_path)
    after = """tokenizer = onnxruntime_genai.Tokenizer(model)
generator = onnxruntime_genai.Generator(model, onnxruntime_genai.GeneratorParams(model))
generator.append_tokens(tokenizer.encode("Counting to twenty: one, two, three, four, five,"))
for _ in range(12):
    generator.generate_next_token()
result = [tokenizer.decode(generator.get_sequence(0))]"""
    theirs, ours = both_results("ONNX Runtime GenAI", tmp_path, "original", after)
    assert "six, seven" in theirs[0]
    assert ours == theirs


def test_tritons_own_schema_reads_the_config(tmp_path):
    import onnx
    from google.protobuf import text_format
    from tritonclient.grpc import model_config_pb2

    graph = """<ir_version: 9, opset_import: ["" : 20]> g (float[batch, n] x) => (float[batch] y)
        <int64[1] k = {1}> { y = ReduceSum<keepdims = 0>(x, k) }"""
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "sum.onnx")
    run("kiln", "compile", "sum.onnx", "--shapes", "batch=1..2", "--name", 'é"', cwd=tmp_path)
    config = text_format.Parse((tmp_path / 'out/é".config.pbtxt').read_text(), model_config_pb2.ModelConfig())
    assert (config.max_batch_size, config.default_model_filename) == (2, 'é".onnx')
    assert list(config.input[0].dims) == [-1] and config.output[0].HasField("reshape")
