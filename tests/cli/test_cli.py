import json
import os
import pty
import re
import shlex
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from importlib import metadata

import onnx
import pytest

from kiln.base.errors import KilnError
from kiln.cli import flags
from kiln.cli.failures import ExitCode
from kiln.cli.terminal import say, say_rows
from kiln.spec.options import Options
from tests.support.deployment import leaders_under
from tests.support.options_page import PAGE
from tests.support.service import (
    HINTS,
    KILN,
    assert_compiled_and_right,
    eventually,
    group_members,
    save_model,
)

COMPILE = ("compile", "dense.onnx", "--shapes", HINTS, "--keep", "all")


@pytest.fixture
def kiln(tmp_path):
    def run(*arguments, status=0, **environment):
        command, variables = [*KILN, *arguments], os.environ | environment
        result = subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=120
        )
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        assert "\x1b" not in result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def server(service, monkeypatch):
    monkeypatch.setenv("KILN_SERVER", str(service.base_url))


@pytest.fixture
def bound_port():
    """A loopback port that is taken, and on which nothing answers."""
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield str(taken.getsockname()[1])


@contextmanager
def started(folder, *arguments, until):
    """A command that has printed `until`. Ctrl-C works on it even where the tests run in the background."""
    with subprocess.Popen(
        [*KILN, *arguments],
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert any(until in line for line in process.stderr)
            yield process
        finally:
            process.kill()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "kiln", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "kiln.cli" in imported
    assert not imported & {"tvm", "onnx", "onnxruntime", "numpy", "celery", "fastapi", "sqlalchemy", "rich"}


def test_version_is_the_installed_one(kiln):
    assert kiln("--version").stdout == f"kiln {metadata.version('onnx-kiln')}\n"


def test_every_option_has_a_flag(kiln):
    shown = set(re.findall(r"--([\w-]+)", kiln("compile", "--help").stdout))
    assert {name.replace("_", "-") for name in Options.model_fields} <= shown


def test_every_exit_code_is_documented():
    page = PAGE.with_name("command-line.md").read_text(encoding="utf-8")
    assert {int(code) for code in re.findall(r"^\| (\d+) \|", page, re.MULTILINE)} == {0, *ExitCode}


def test_flags_and_files_mean_what_the_json_does(tmp_path):
    (tmp_path / "options.json").write_bytes(
        b'\xef\xbb\xbf{"precision_deny": ["Gather"],\r\n "threads": 2}\r\n'
    )
    given = {"precision": "FP16", "threads": "2", "cache": False, "blocklist_ops": ["Sin, Cos", "Tan"]}
    given["profiles"] = ["past=0,new=8", '[{"past": 8, "new": 1}]']
    assert flags.read_options(f"@{tmp_path}/options.json", given) == Options(
        precision="fp16",
        precision_deny=["Gather"],
        threads=2,
        cache=False,
        blocklist_ops=["Sin", "Cos", "Tan"],
        profiles=[{"past": 0, "new": 8}, {"past": 8, "new": 1}],
    )


@pytest.mark.parametrize(
    ("source", "given", "words"),
    [
        ('{"keep": "faster"}', {"keep": "all"}, "disagree"),
        (None, {"threads": "two"}, "threads cannot take 'two'"),
        (None, {"profiles": ["n=1..8"]}, "one size"),
        ("@missing.json", {}, "cannot read 'missing.json'"),
        ("@/dev/null", {}, "found nothing"),
        (sys.executable, {}, "put an @"),
    ],
)
def test_bad_flags_name_their_cause(source, given, words):
    with pytest.raises(KilnError, match=words):
        flags.read_options(source, given)


def test_compile_here_prints_lines_that_load_the_artifact(kiln, model, tmp_path):
    (tmp_path / "hints.txt").write_text(f"{HINTS}\n")
    folder = 'my "out" [red]'
    result = kiln("compile", model.name, "--shapes", "@hints.txt", "--keep", "all", "-o", folder)
    assert re.search(
        r"Speed-up .*x ONNX Runtime.*\nError .*\nCompiled   100.0% .* 1 partition,", result.stdout
    )
    assert "20% build\n" in result.stderr
    assert_compiled_and_right(tmp_path / folder)
    script = "\n".join(
        ["import onnxruntime", *result.stdout.splitlines()[-3:], "print(model.get_inputs()[0].name)"]
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"pixels\n"


def test_compile_on_a_server_sends_external_data(kiln, service, tmp_path):
    save_model(tmp_path, "weights/dense.bin")
    result = kiln(
        *COMPILE, "--server", str(service.base_url), "-o", "a/b", "--json", "--min-speedup", "0.001x"
    )
    document = json.loads(result.stdout)
    assert (document["directory"], document["summary"]["compiled_share"]) == ("a/b", 1)
    assert document["job_id"] in result.stderr
    assert_compiled_and_right(tmp_path / "a/b")


def test_a_pipeline_fails_on_a_regression(kiln, server, model, tmp_path):
    document = json.loads(kiln(*COMPILE, "--min-speedup", "1000", "--json", status=3).stdout)
    assert (document["error"]["code"], document["summary"]["verified"]) == ("too_slow", "model")
    assert_compiled_and_right(tmp_path / "out")
    assert (
        "asks for 1000x"
        in kiln("verify", "out", "--baseline", model, "--min-speedup", "1000", status=3).stderr
    )
    assert "needs --baseline" in kiln("verify", "out", "--min-speedup", "1", status=2).stderr


def test_the_summary_says_what_stayed_on_onnx_runtime(kiln, server, model):
    network = onnx.load(model)
    network.graph.node[1].name = "[bold]größe\x1b[2J"
    onnx.save(network, model)
    summary = kiln(*COMPILE, "--blocklist-ops", "Relu").stdout
    assert re.search(r"1 Relu( \(\S+ ms\))?: Its op type is in blocklist_ops\. Remove", summary)
    assert "at [bold]größe\\x1b[2J (#1)" in kiln("explain", model, "--blocklist-ops", "Relu").stdout


def test_the_job_commands(kiln, server, model, tmp_path):
    label = f"[red]:smile: {uuid.uuid4().hex}"
    submitted = kiln(*COMPILE, "--model-id", label, "--no-cache", "--detach")
    job_id, link = submitted.stdout.strip(), submitted.stderr.split()[-1]
    assert "Stage write took" in kiln("jobs", "logs", "--follow", job_id).stdout
    assert re.search(
        rf"{job_id} +succeeded .* cpu +fp32 +\d\.\de[-+]\d+ +\S+x +{re.escape(label)}",
        kiln("jobs", "list", "--model-id", label).stdout,
    )
    assert re.search(r"State +succeeded\n(.*\n)+Speed-up", kiln("jobs", "show", link).stdout)
    assert "had already succeeded" in kiln("jobs", "cancel", job_id).stdout
    kiln("jobs", "download", job_id)
    assert_compiled_and_right(tmp_path / "out")
    assert (
        json.loads(kiln("jobs", "show", "0" * 32, "--json", status=2).stdout)["error"]["code"]
        == "job_not_found"
    )


def test_ctrl_c_on_a_server_says_how_to_go_on(kiln, service, model, tmp_path):
    where = ("--target", "cuda-sm_121", "--server", str(service.base_url))
    with started(tmp_path, *COMPILE, *where, until="No live worker") as process:
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        advice = dict(re.findall(r"To (\w+):  kiln (.*)", process.stderr.read()))
    assert "is cancelled" in kiln(*shlex.split(advice["cancel"])).stdout
    assert "was cancelled" in kiln(*shlex.split(advice["resume"]), status=1).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stopping_a_local_compile_leaves_no_process_and_no_file(model, tmp_path, number):
    with started(tmp_path, *COMPILE, until="load") as process:
        [fork_server] = leaders_under([process.pid])
        [compiler] = leaders_under([fork_server])
        process.send_signal(number)
        assert process.wait(30) == 130
        assert process.stderr.read().endswith("Stopped. out is as it was.\n")
    eventually(lambda: not group_members(compiler) and not group_members(fork_server))
    assert list(tmp_path.iterdir()) == [model]


def test_the_next_compile_clears_what_a_killed_one_left(kiln, model, tmp_path):
    with started(tmp_path, *COMPILE, until="load") as process:
        process.kill()
    (tmp_path / "out/.kiln-notes").mkdir()
    assert len(list((tmp_path / "out").glob(".kiln-*"))) > 1
    kiln(*COMPILE)
    assert_compiled_and_right(tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").glob(".*")] == [".kiln-notes"]


@pytest.mark.parametrize("victim", ["fork server", "child"])
def test_a_killed_compiler_is_a_message(model, tmp_path, victim):
    with started(tmp_path, *COMPILE, until="load") as process:
        [fork_server] = leaders_under([process.pid])
        [compiler] = leaders_under([fork_server])
        os.kill(compiler if victim == "child" else fork_server, signal.SIGKILL)
        assert process.wait(30) == 1
        assert "compiler_crashed" in process.stderr.read()
    eventually(lambda: not group_members(compiler))


def test_a_terminal_gets_bars(server, model, tmp_path):
    ours, theirs = pty.openpty()
    command = [*KILN, *COMPILE, "--no-cache", "--tune-seconds", "2"]
    environment, shown = os.environ | {"TERM": "xterm", "TTY_INTERACTIVE": "1"}, b""
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with open(ours, "rb", 0) as terminal, suppress(OSError):  # That is how a terminal ends.
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0, shown
    assert {"upload", "compile", "download"} <= set(re.findall(r"([a-z]+) +\S*[━-]{9}", shown.decode()))


def test_a_failed_compile_names_the_cause_and_leaves_nothing(kiln, service, tmp_path):
    (tmp_path / "notes.txt").write_text("These are my notes, not a model.\n")
    for where in ([], ["--server", str(service.base_url)]):
        assert "invalid_model" in kiln("compile", "notes.txt", *where, status=2).stderr
        assert not (tmp_path / "out").exists()


def test_the_original_is_never_overwritten(kiln, model, tmp_path):
    content = model.rename(tmp_path / "model.onnx").read_bytes()
    assert "is an input of this compile" in kiln("compile", "model.onnx", "-o", ".", status=1).stderr
    assert (tmp_path / "model.onnx").read_bytes() == content


def test_a_server_that_does_not_answer_is_named(kiln, model, bound_port):
    assert bound_port in kiln("compile", model, "--server", f"127.0.0.1:{bound_port}", status=4).stderr


def test_a_port_in_use_is_named(kiln, bound_port):
    assert "--port" in kiln("api", "--port", bound_port, status=1).stderr


def test_keys_that_would_not_be_checked_stop_the_service(kiln):
    assert "KILN_API_KEYS" in kiln("api", "--port", "0", status=1, KILN_API_KEYS="no-owner").stderr


def test_names_cannot_drive_the_terminal_or_forge_a_row(capsys):
    say("größe\x1b[2J\r")
    say_rows([("On ORT", "a\nSpeed-up   9x")])
    assert capsys.readouterr().out == "größe\\x1b[2J\\r\nOn ORT     a\\nSpeed-up   9x\n"
