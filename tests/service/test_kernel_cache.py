from kiln.compiler import cache
from kiln.store.blobs import Blobs
from kiln_worker.kernel_cache import sharing_kernels


def test_one_workers_kernels_reach_another_through_the_blob_store(tmp_path, monkeypatch):
    blobs = Blobs(tmp_path / "blobs")
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "first"))
    with sharing_kernels(blobs):
        cache.cached_file("kernel_1.o", lambda path: path.write_bytes(b"code"))

    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "second"))
    with sharing_kernels(blobs):
        assert (cache.entries_dir() / "kernel_1.o").read_bytes() == b"code"
    assert len(blobs.kernel_packs(cache.compiler_fingerprint())) == 1
