import shutil
from pathlib import Path

from kiln import compiler
from kiln.compiler.support.cache import compiler_fingerprint, fingerprint


def test_any_change_to_the_compiler_changes_its_fingerprint(tmp_path):
    sources = Path(shutil.copytree(Path(compiler.__file__).parent, tmp_path / "compiler"))
    (sources / "__pycache__").mkdir(exist_ok=True)
    (sources / "__pycache__" / "other.pyc").write_bytes(b"bytecode")
    seen = [fingerprint(sources)]
    assert seen == [compiler_fingerprint()]
    for suffix in ("py", "c", "h", "cuh", "map"):
        path = max(sources.rglob(f"*.{suffix}"))
        path.write_text(path.read_text() + "\n")
        seen.append(fingerprint(sources))
    (sources / "new").mkdir()
    path.rename(sources / "new" / path.name)
    assert len({*seen, fingerprint(sources)}) == len(seen) + 1
