"""Text as samples, and folders that have only safetensors."""

import gc
import json
import stat

import numpy as np
import onnx
import pytest

import kiln
from kiln.base.errors import InvalidModelError, InvalidSamplesError
from kiln.folder import read_source
from kiln.spec.options import Options
from tests.support import model
from tests.support.folders import assemble, write

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "a", "kiln", "fires", "clay"]
INPUTS = "int64[b, s] input_ids, int64[b, s] attention_mask, int32[b, s] token_type_ids"


def folder_with(tmp_path, inputs=INPUTS):
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {
            "type": "WordLevel",
            "vocab": {word: n for n, word in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
    }
    config = json.dumps({"pad_token": {"content": "[PAD]"}, "model_max_length": 12})
    folder = write(
        tmp_path / "in", {"tokenizer.json": json.dumps(tokenizer), "tokenizer_config.json": config}
    )
    (folder / "onnx").mkdir()
    table = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
    text = f"g ({inputs}) => (float[b, s, 16] y) {{ e = Gather(table, input_ids) y = Tanh(e) }}"
    onnx.save(model(text, initializers={"table": table}), folder / "onnx/model.onnx")
    return folder


def samples_of(folder, content, shapes=None, **options):
    (path := folder.parent / "lines.txt").write_bytes(content)
    found = read_source(folder, shapes, None, path, Options(**options))
    return [
        {name: x.tolist() for name, x in np.load(each).items()}
        for each in found.members[0].submission.samples
    ]


@pytest.mark.parametrize(
    "content",
    [
        b"a kiln\tclay\nfires\ta\n",
        b"\xef\xbb\xbfa kiln \t clay\t\r\n\r\n fires\t\ta",
        b"a kiln\tclay\rfires\ta\r",
    ],
)
def test_pairs_are_tokenised_and_padded_however_they_were_saved(tmp_path, content):
    assert samples_of(folder_with(tmp_path), content) == [
        {
            "input_ids": [[1, 4, 5, 2, 7, 2], [1, 6, 2, 4, 2, 3]],
            "attention_mask": [[1] * 6, [1] * 5 + [0]],
            "token_type_ids": [[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0]],
        }
    ]


@pytest.mark.parametrize(
    ("shapes", "options", "expected"),
    [
        (None, {}, [(4, 12), (1, 3)]),
        ("b=1, s=16", {}, [(1, 16)] * 5),
        ("attention_mask:3x4..8", {}, [(3, 8), (3, 4)]),
        (None, {"max_batch_size": 3, "max_seq_size": 5}, [(3, 5), (2, 3)]),
    ],
)
def test_samples_fit_the_hints_and_the_tokenizers_limit(tmp_path, shapes, options, expected):
    found = samples_of(folder_with(tmp_path), b"a\n" + b"clay " * 50 + b"\nkiln\na\na\n", shapes, **options)
    assert [np.shape(each["input_ids"]) for each in found] == expected


def test_a_long_file_gives_batches_from_all_along_it(tmp_path):
    found = samples_of(folder_with(tmp_path), b"a\n" * 10_000 + b"clay\n" * 10_000)
    words = [row[1] for each in found for row in each["input_ids"]]
    assert len(words) == 512 and 200 < words.count(7) < 312


def test_a_decoder_gets_prompts_and_an_empty_cache(tmp_path):
    inputs = "int64[b, s] input_ids, int64[b, s] position_ids, float[b, 2, p, 4] past_key"
    first, _ = samples_of(folder_with(tmp_path, inputs), b"a kiln\nclay\n")
    assert first == {"input_ids": [[1, 4, 5, 2]], "position_ids": [[0, 1, 2, 3]], "past_key": [[[], []]]}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n \n", "has no text"),
        (b"a\tb\n\nc\n", "Line 1 .* is a pair, but line 3"),
        (b"a\tb\t1\n", "Line 1 .* has 3 columns"),
        ("a\tb\n".encode("utf-16"), "neither an .npz nor UTF-8"),
    ],
)
def test_text_that_is_ambiguous_names_the_cause(tmp_path, content, words):
    with pytest.raises(InvalidSamplesError, match=words):
        samples_of(folder_with(tmp_path), content)


def test_text_needs_a_tokenizer_and_a_model_that_takes_tokens(tmp_path):
    with pytest.raises(InvalidSamplesError, match="no model in the folder takes only input_ids"):
        samples_of(folder := folder_with(tmp_path / "1", f"{INPUTS}, float[b, 3] pixels"), b"a")
    with pytest.raises(InvalidSamplesError, match="Give the model's folder"):
        read_source(folder / "onnx/model.onnx", None, None, folder.parent / "lines.txt", Options())
    with pytest.raises(InvalidSamplesError, match=r"has no tokenizer\.json"):
        samples_of(folder_with(tmp_path / "2") / "onnx", b"a")


def test_the_text_is_not_copied_and_its_tokens_do_not_outlive_the_job(tmp_path):
    source = write(folder_with(tmp_path), {"mine.txt": "a kiln"})
    folder = assemble(source, tmp_path / "out", samples=source / "mine.txt")
    assert folder.not_copied == {"mine.txt": "a sample"}
    (sample,) = folder.members[0].submission.samples
    assert sample.exists()
    del folder
    gc.collect()
    assert not sample.exists()


@pytest.mark.slow
def test_a_compile_checks_on_the_text(tmp_path):
    source = write(folder_with(tmp_path), {"mine.txt": "a kiln\nfires clay kiln"})
    (report,) = kiln.compile(source, samples=source / "mine.txt", keep="all").reports().values()
    (check,) = (each for each in report.checks if each.label == "sample 1")
    assert report.partitions and check.input_shapes["input_ids"] == (2, 5) and check.max_error < 1e-5


def test_without_optimum_safetensors_give_the_commands_to_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("kiln.folder.export.find_spec", lambda name: None)
    source = write(tmp_path / "my model", {"config.json": "{}", "model.safetensors": "weights"})
    with pytest.raises(InvalidModelError) as error:
        read_source(source, None, None, (), Options())
    assert "pip install optimum-onnx" in error.value.message
    assert f"optimum-cli export onnx --model '{source}' exported" in error.value.message


def with_exporter(monkeypatch, tmp_path, code):
    """`make test-libraries` runs the real one."""
    monkeypatch.setattr("kiln.folder.export.find_spec", lambda name: name)
    monkeypatch.setattr("kiln.folder.export._SCRIPT", write(tmp_path, {"script.py": code}) / "script.py")
    return write(
        tmp_path / "in", {"config.json": "{}", "model.safetensors": "w", "1_Pooling/config.json": "{}"}
    )


def test_an_export_takes_the_place_of_the_weights_and_is_as_private(tmp_path, monkeypatch):
    code = "import os, sys; os.mkdir(sys.argv[2]); open(sys.argv[2] + '/model.onnx', 'w').write('exported')"
    source = with_exporter(monkeypatch, tmp_path, code)
    (source / "model.safetensors").chmod(0o600)
    folder = assemble(source, tmp_path / "out")
    assert (folder.copies, list(folder.not_copied)) == (
        ("1_Pooling/config.json", "config.json"),
        ["model.safetensors"],
    )
    assert "exported" in (tmp_path / "out/model.onnx").read_text() and not (source / "model.onnx").exists()
    assert folder.members[0].submission.origin.withheld == stat.S_IRWXG | stat.S_IRWXO


def test_a_failed_export_gives_its_cause(tmp_path, monkeypatch):
    source = with_exporter(
        monkeypatch, tmp_path, "print('noise', flush=True); raise KeyError('no such model')"
    )
    with pytest.raises(InvalidModelError, match=r"could not export .*no such model"):
        read_source(source, None, None, (), Options())
