"""Who can read the service's files."""

import os
import sqlite3
import struct
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from kiln.spec.settings import Settings
from kiln.store import Store
from kiln_worker.scratch import scratch_folder

ANN, BOB, EVE, TEAM = 61001, 61002, 61003, 61000


@pytest.fixture(autouse=True)
def _open_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def use(settings):
    """Make each kind of file that the service has."""
    store = Store.open(settings)
    assert store.doorbell.ring("job", "queue")
    store.blobs.writer().finish()
    with tempfile.TemporaryDirectory() as folder, scratch_folder(settings.data_dir / "scratch"):
        (pack := Path(folder, f"{'b' * 32}.zip")).touch()
        store.blobs.put_kernel_pack("a" * 16, pack)


def opened(root, bits=0o077):
    return {str(path.relative_to(root)) for path in (root, *root.rglob("*")) if path.stat().st_mode & bits}


def open_to_all(root):
    """As earlier releases left it."""
    for path in (root, *root.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


@pytest.mark.parametrize("umask", [0, 0o002, 0o022])
def test_a_new_data_folder_is_private_and_so_are_its_journals(tmp_path, umask):
    os.umask(umask)
    use(Settings(data_dir=(data := tmp_path / "new/data")))
    with closing(sqlite3.connect(data / "jobs.db")) as connection:
        connection.execute("DELETE FROM ownership")
        assert (data / "jobs.db-journal").exists() and opened(data) == set()


def test_an_existing_data_folder_is_closed(settings):
    use(settings)
    open_to_all(settings.data_dir)
    Store.open(settings)
    assert opened(settings.data_dir) == set()


@pytest.mark.parametrize("notes", ["notes", "scratch/worker-notes/a", "blobs/notes", "blobs/kernels/a/b.zip"])
def test_a_users_file_and_the_way_to_it_stay_open(settings, notes):
    use(settings)
    (settings.data_dir / notes).parent.mkdir(parents=True, exist_ok=True)
    (settings.data_dir / notes).touch()
    open_to_all(settings.data_dir)
    use(settings)
    assert opened(settings.data_dir) == {notes, *map(str, Path(notes).parents)}


@pytest.mark.parametrize("kind", ["working folder", "home", "sticky"])
def test_a_common_folder_keeps_its_mode_even_if_it_is_empty(tmp_path, monkeypatch, kind):
    (folder := tmp_path / "common").mkdir()
    folder.chmod(mode := 0o1777 if kind == "sticky" else 0o755)
    monkeypatch.chdir(folder if kind == "working folder" else tmp_path)
    monkeypatch.setenv("HOME", str(folder if kind == "home" else tmp_path))
    use(Settings(data_dir={"working folder": ".", "home": "~", "sticky": folder}[kind]))
    assert (opened(folder), folder.stat().st_mode & 0o7777) == ({"."}, mode)


@pytest.mark.parametrize("spelling", ["{}", "file:{}?uri=true"])
def test_files_outside_the_data_folder_are_private_too(tmp_path, spelling):
    (outside := tmp_path / "outside").mkdir()
    (outside / "notes").touch()
    settings = Settings(
        data_dir=tmp_path / "data",
        database_url=f"sqlite:///{spelling.format(outside / 'a.db')}",
        broker_url=f"sqlite:///{outside}/b.db",
        storage_url=str(outside),
    )
    for _ in range(2):
        use(settings)
        assert opened(outside) == {".", "notes"}
        open_to_all(outside)


def test_a_group_that_shares_only_the_blobs_keeps_the_way_to_them(settings):
    use(settings)
    open_to_all(settings.data_dir)
    settings.storage.chmod(0o2775)
    Store.open(settings)
    assert opened(settings.data_dir, 0o007) == {"."}
    assert settings.storage.stat().st_mode & 0o7777 == 0o2770


def acl_for(*users):
    """`setfacl -m u:USER:rwx` on a folder of mode 755, in the kernel's encoding."""
    entries = [(1, 7, -1), *((2, 7, user) for user in users), (4, 5, -1), (16, 7, -1), (32, 5, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


# It imports everything as root, since the other users may be unable to read this Python.
TAKING_TURNS = """if True:
    import os, sys, tempfile, traceback
    from pathlib import Path
    from kiln.spec.settings import Settings
    from kiln.store import Store
    from tests.store.test_permissions import ANN, BOB, EVE, TEAM, use

    def take_turn(data):
        use(Settings(data_dir=data))
        blobs = Store.open(Settings(data_dir=data)).blobs
        *others, _ = sorted(blobs.keys(), key=lambda key: blobs.path(key).stat().st_uid == os.getuid())
        for key in others:
            list(blobs.read(key))
            blobs.delete(key)

    def read_nothing(data):
        assert not [name for name in files if os.access(name, os.R_OK)]

    with tempfile.TemporaryDirectory() as folder:
        take_turn(Path(folder))
    data = Path(sys.argv[1])
    for user, step in ((ANN, take_turn), (BOB, take_turn), (ANN, take_turn), (EVE, read_nothing)):
        files = [path for path in data.rglob("*") if path.is_file()]
        if os.fork() == 0:
            os.setgroups([] if user == EVE else [TEAM]), os.setgid(user), os.setuid(user), os.umask(0o077)
            try: step(data)
            except BaseException: traceback.print_exc(), os._exit(1)
            os._exit(0)
        assert os.wait()[1] == 0, user
    assert len(list(data.glob("blobs/??/*"))) == 1
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be several users")
@pytest.mark.parametrize("choice", ["setgid", "group alone", "default ACL", "access ACL"])
@pytest.mark.slow
def test_two_users_share_a_folder_by_choice_and_a_third_reads_nothing(choice):
    root = Path(__file__).parents[2]
    if not all(path.stat().st_mode & 0o001 for path in (root, *root.parents)):
        pytest.skip("other users cannot read this checkout's migrations")
    with tempfile.TemporaryDirectory() as name:  # Not under pytest's folder, which only its owner may enter.
        if choice.endswith("ACL"):
            os.setxattr(name, "system.posix_acl_access", acl_for(ANN, BOB))
            if choice == "default ACL":
                os.setxattr(name, "system.posix_acl_default", acl_for(ANN, BOB))
        else:
            os.chown(name, -1, TEAM)
            Path(name).chmod(0o2775 if choice == "setgid" else 0o770)
        subprocess.run([sys.executable, "-c", TAKING_TURNS, name], cwd=root, check=True, timeout=120)
