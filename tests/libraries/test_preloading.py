"""Programs that cannot register a library, each on the original and, under kiln_autoload.so, on an artifact.

They need npm, g++, and micromamba for conda-forge's build of ONNX Runtime with its C++ headers.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.libraries.running import SENTENCES, VOICE, run, snapshot

pytestmark = pytest.mark.libraries

NODE = """
const ort = require("onnxruntime-node");
const row = (values) => new ort.Tensor("int64", BigInt64Array.from(values, BigInt), [1, values.length]);
const ids = [101, 1037, 18989, 8769, 5726, 102];
const filled = (value) => row(ids.map(() => value));
const feeds = { input_ids: row(ids), attention_mask: filled(1), token_type_ids: filled(0) };
const [file, way] = process.argv.slice(2);
ort.InferenceSession.create(way === "bytes" ? require("fs").readFileSync(file) : file)
  .then((session) => session.run(feeds))
  .then((outputs) => console.log(outputs.last_hidden_state.data.join(" ")));
"""
CPP = """
#include <iostream>
#include <onnxruntime_cxx_api.h>

int main(int, char **arguments) {
  Ort::Env env;
  Ort::Session session(env, arguments[1], Ort::SessionOptions());
  int64_t rows[3][6] = {{101, 1037, 18989, 8769, 5726, 102}, {1, 1, 1, 1, 1, 1}, {}}, shape[] = {1, 6};
  auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  std::vector<Ort::Value> feeds;
  for (auto &row : rows) feeds.push_back(Ort::Value::CreateTensor(memory, row, 6, shape, 2));
  const char *inputs[] = {"input_ids", "attention_mask", "token_type_ids"}, *output = "last_hidden_state";
  auto results = session.Run(Ort::RunOptions(), inputs, feeds.data(), 3, &output, 1);
  for (int n = 0; n < 6 * 384; n++) std::cout << results[0].GetTensorData<float>()[n] << " ";
}
"""
SHERPA = """
import sys, sherpa_onnx
from piper.phonemize_espeak import EspeakPhonemizer
vits = sherpa_onnx.OfflineTtsVitsModelConfig(sys.argv[1], tokens="tokens.txt", noise_scale=0, noise_scale_w=0)
voice = sherpa_onnx.OfflineTts(sherpa_onnx.OfflineTtsConfig(sherpa_onnx.OfflineTtsModelConfig(vits=vits)))
speech = sherpa_onnx.GenerationConfig()
sentences = EspeakPhonemizer().phonemize("en-us", sys.argv[2])
speech.phoneme_codepoints = [list(map(ord, each)) for each in sentences]
print(*voice.generate(sys.argv[2], speech).samples)
"""


def compiled(original, folder):
    run("kiln", "compile", original, "--keep", "all", "-o", "out", cwd=folder)
    assert json.loads((folder / "out/report.json").read_bytes())["summary"]["compiled_share"] > 0.9
    return original, folder / "out"


def assert_same_results(command, models, folder, atol):
    """Kiln's kernels must run on the artifact, and only there. Both sides have the hook."""
    (original, out), results = models, []
    for side, model in (("theirs", original), ("ours", out / "model.onnx")):
        variables = {"LD_PRELOAD": str(out / "kiln_autoload.so"), "KILN_PROFILE_FILE": str(folder / side)}
        (folder / side).unlink(missing_ok=True)
        results.append(np.array(run(*command(model), cwd=folder, **variables).split(), float))
    assert (folder / "ours").stat().st_size and not (folder / "theirs").exists()
    assert len(results[0]) > 2000
    np.testing.assert_allclose(*results, atol=atol)


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    original = Path(snapshot("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "onnx/model.onnx")
    return compiled(original, tmp_path_factory.mktemp("minilm"))


def test_onnxruntime_node(minilm, tmp_path):
    (tmp_path / "package.json").write_text("{}")
    (tmp_path / "app.js").write_text(NODE)
    run("npm", "install", "--ignore-scripts", "onnxruntime-node", cwd=tmp_path)  # Its script only adds CUDA.
    assert_same_results(lambda model: ["node", "app.js", model], minilm, tmp_path, 1e-4)
    assert_same_results(lambda model: ["node", "app.js", model, "bytes"], minilm, tmp_path, 1e-4)


def test_a_cpp_program(minilm, tmp_path):
    ort = tmp_path / "ort"
    run("micromamba", "create", "-y", "-p", ort, "-c", "conda-forge", "onnxruntime-cpp=*=*cpu", cwd=tmp_path)
    (tmp_path / "app.cpp").write_text(CPP)
    headers = next(ort.rglob("onnxruntime_cxx_api.h")).parent
    linking = [f"-L{ort}/lib", f"-Wl,-rpath,{ort}/lib", "-lonnxruntime"]
    run("g++", "-std=c++17", "-O2", f"-I{headers}", "app.cpp", *linking, "-o", "app", cwd=tmp_path)
    assert_same_results(lambda model: ["./app", model], minilm, tmp_path, 1e-4)


def test_sherpa_onnx(tmp_path):
    """It takes a Piper voice with its settings as metadata, and its phonemes in a file."""
    import onnx

    voice = next(Path(snapshot("rhasspy/piper-voices", f"{VOICE}/*.onnx*"), VOICE).glob("*.onnx"))
    config, model = json.loads(Path(f"{voice}.json").read_bytes()), onnx.load(voice)
    settings = {"model_type": "vits", "comment": "piper", "language": "English", "has_espeak": "1"}
    settings |= {"voice": config["espeak"]["voice"], "n_speakers": "1"}
    onnx.helper.set_model_props(model, settings | {"sample_rate": str(config["audio"]["sample_rate"])})
    onnx.save(model, tmp_path / "voice.onnx")
    phonemes = (f"{name} {ids[0]}\n" for name, ids in config["phoneme_id_map"].items())
    (tmp_path / "tokens.txt").write_text("".join(phonemes), encoding="utf-8")
    models = compiled(tmp_path / "voice.onnx", tmp_path)
    assert_same_results(
        lambda file: [sys.executable, "-c", SHERPA, file, SENTENCES[1]], models, tmp_path, 1e-3
    )
