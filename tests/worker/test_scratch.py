"""A worker removes only what a worker made."""

import logging
import shutil
import subprocess
import sys

from kiln_worker.scratch import scratch_folder

WORKSPACE = "0123456789abcdef" * 2
KILLED = """if True:
    import os, pathlib, sys
    from kiln_worker.scratch import scratch_folder
    with scratch_folder(pathlib.Path(sys.argv[1])) as own:
        (own / sys.argv[2]).mkdir()
        os.kill(os.getpid(), 9)
"""


def make(folder, mode, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    folder.chmod(mode)
    return folder


def test_a_killed_workers_folder_goes_and_all_others_stay(tmp_path, caplog):
    caplog.set_level(logging.INFO, "kiln_worker")
    scratch, like_a_workers = tmp_path / "scratch", {"lock": "", f"{WORKSPACE}/log.txt": ""}
    with scratch_folder(scratch) as live:
        assert subprocess.run([sys.executable, "-c", KILLED, scratch, WORKSPACE]).returncode == -9
        (killed,) = set(scratch.glob("worker-*")) - {live}
        shutil.copytree(killed, scratch / "worker-evidence")
        make(scratch / "worker-notes", 0o700, like_a_workers)
        make(scratch / "worker-notebook", 0o700, {"lock": "", "todo.txt": "mine"})
        make(scratch / "worker-checkout", 0o755, like_a_workers)
        make(scratch / "worker-unlocked", 0o700, {f"{WORKSPACE}/log.txt": ""})
        (scratch / "worker-shortcut").symlink_to(make(tmp_path / "elsewhere", 0o700, like_a_workers))
        (scratch / "worker-textfile").write_text("mine")
        unmarked = make(scratch / "worker-x1y2z3_4", 0o700, like_a_workers)  # as earlier releases made it
        kept = {path for path in tmp_path.rglob("*") if not {killed, unmarked} & {path, *path.parents}}
        with scratch_folder(scratch):
            pass
        assert set(tmp_path.rglob("*")) == kept
    assert f"Removed {killed}" in caplog.text and f"Removed {unmarked}" in caplog.text
