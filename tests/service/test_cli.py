import os
import socket
import subprocess
import sys

import pytest

from kiln.cli.terminal import say
from tests.service.support import HINTS, KILN, assert_compiled_and_right, save_model


def kiln(*arguments, cwd, **environment):
    return subprocess.run(
        [*KILN, *arguments],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


def assert_refused(result, words):
    assert result.returncode == 1
    assert words in result.stderr
    assert "Traceback" not in result.stderr


@pytest.fixture
def bound_port():
    """A loopback port that is taken, and on which nothing answers."""
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield str(taken.getsockname()[1])


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "kiln", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "kiln.cli" in imported
    assert not imported & {"tvm", "onnx", "onnxruntime", "numpy", "celery", "fastapi", "sqlalchemy"}


def test_compile_here(model, tmp_path):
    result = kiln("compile", model.name, "--shapes", HINTS, "--keep", "all", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "1 partition" in result.stdout
    assert_compiled_and_right(tmp_path / "out")


def test_compile_on_a_server_sends_external_data(service, tmp_path):
    model = save_model(tmp_path, "weights/dense.bin")
    flags = [
        "--shapes",
        HINTS,
        "--options",
        '{"keep": "all"}',
        "--server",
        str(service.base_url),
        "-o",
        "a/b",
    ]
    result = kiln("compile", model, *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert_compiled_and_right(tmp_path / "a/b")


def test_a_failed_compile_names_the_cause_and_leaves_nothing(service, tmp_path):
    (tmp_path / "notes.txt").write_text("These are my notes, not a model.\n")
    for where in ([], ["--server", str(service.base_url)]):
        assert_refused(kiln("compile", "notes.txt", *where, cwd=tmp_path), "invalid_model")
        assert not (tmp_path / "out").exists()


def test_the_original_is_never_overwritten(model, tmp_path):
    content = model.rename(tmp_path / "model.onnx").read_bytes()
    assert_refused(kiln("compile", "model.onnx", "-o", ".", cwd=tmp_path), "Choose another -o")
    assert (tmp_path / "model.onnx").read_bytes() == content


def test_flags_that_disagree_are_refused(model, tmp_path):
    result = kiln("compile", model, "--keep", "all", "--options", '{"keep": "faster"}', cwd=tmp_path)
    assert_refused(result, "disagree")


def test_a_server_that_does_not_answer_is_named(model, tmp_path, bound_port):
    assert_refused(kiln("compile", model, "--server", f"127.0.0.1:{bound_port}", cwd=tmp_path), bound_port)


def test_a_port_in_use_is_named(tmp_path, bound_port):
    assert_refused(kiln("api", "--port", bound_port, cwd=tmp_path), "--port")


def test_keys_that_would_not_be_checked_stop_the_service(tmp_path):
    assert_refused(kiln("api", "--port", "0", cwd=tmp_path, KILN_API_KEYS="no-owner"), "KILN_API_KEYS")


def test_names_cannot_drive_the_terminal(capsys):
    say("größe\x1b[2J\r")
    assert capsys.readouterr().out == "größe\\x1b[2J\\r\n"
