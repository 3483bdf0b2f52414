"""Running a compiled artifact under Wine, beside its original on Linux."""

import re
import subprocess

from kiln.artifact import MODEL_FILE, locate
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.output.windows_runner import Call
from tests.support.compiling import assert_equal_values

_SYSTEM_LIBRARY = re.compile(r"KERNEL32\.dll|api-ms-win-crt-[\w-]+\.dll")


def run_on_windows(windows, artifact, *feeds, threads=2, **variables):
    """The outputs of each call, in order."""
    where, names = locate(artifact.dir), [output.name for output in artifact.report.outputs]
    calls = [Call(each, names) for each in feeds]
    answers = windows.run(where / MODEL_FILE, where / "kernels.dll", calls, threads, **variables)
    return [list(outputs.values()) for outputs in answers.outputs]


def assert_matches_on_windows(windows, artifact, *feeds, threads=4):
    original = open_session(artifact.original, exact=True)
    found = run_on_windows(windows, artifact, *feeds, threads=threads, KILN_THREADS=str(threads))
    for each, outputs in zip(feeds, found, strict=True):
        for ours, theirs in zip(outputs, original.run(None, each), strict=True):
            assert_equal_values(ours, theirs)


def assert_verified_under_wine(artifact):
    linux, windows = artifact.report.systems
    assert (linux.os, linux.verified, linux.method) == ("linux", True, "native")
    assert (windows.os, windows.verified, windows.method) == ("windows", True, "wine"), windows.detail
    table = subprocess.check_output(["objdump", "-p", locate(artifact.dir) / "kernels.dll"], text=True)
    imported = re.findall(r"DLL Name: (\S+)", table)
    assert imported and all(map(_SYSTEM_LIBRARY.fullmatch, imported)), imported
