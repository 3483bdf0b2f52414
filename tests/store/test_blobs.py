"""A folder and S3 behave alike."""

import hashlib
import random
import threading
from dataclasses import replace

import httpx2
import pytest

from kiln.compiler.support import cache
from kiln.store.blobs import LostBlobError
from kiln.store.folder import FolderBlobs
from kiln.store.s3 import PART_BYTES, S3Blobs
from kiln_worker.kernel_cache import fetch_shared, share_new
from tests.support.relay import relaying

LARGE = random.Random(0).randbytes(2 * PART_BYTES + 12345)


@pytest.fixture(params=["folder", "s3"])
def blobs(request, tmp_path):
    if request.param == "folder":
        return FolderBlobs(tmp_path / "blobs")
    return S3Blobs(f"s3://{request.getfixturevalue('bucket')}/some/prefix")


def started(blobs, content):
    writer = blobs.writer()
    for start in range(0, len(content), 300_000):
        writer.write(content[start : start + 300_000])
    return writer


def all_keys(blobs):
    return list(blobs.older_than(-60))


@pytest.mark.parametrize("size", [0, 10, PART_BYTES, len(LARGE)])
def test_a_blob_comes_back_as_it_went_in(blobs, tmp_path, size):
    blob = started(blobs, LARGE[:size]).finish()
    blobs.fetch(blob, tmp_path / "new/copy")
    digest = hashlib.sha256(LARGE[:size]).hexdigest()
    assert (blob.size, blob.sha256) == (size, digest)
    assert hashlib.sha256((tmp_path / "new/copy").read_bytes()).hexdigest() == digest


def test_a_range_reads_like_a_slice(blobs):
    content = b"0123456789"
    key = started(blobs, content).finish().key
    for start, end in [(0, None), (0, 10), (3, 7), (9, None), (4, 4), (0, 0), (5, 99), (10, None), (12, 20)]:
        assert b"".join(blobs.read(key, start, end)) == content[start:end]


def test_a_deleted_blob_is_missing_before_the_first_chunk(blobs):
    key = started(blobs, b"gone").finish().key
    assert (all_keys(blobs), list(blobs.older_than(3600))) == ([key], [])
    blobs.delete(key)
    blobs.delete(key)
    for end in (None, 2):
        with pytest.raises(FileNotFoundError):
            blobs.read(key, 0, end)


@pytest.mark.parametrize("finished", [False, True])
def test_a_discarded_blob_leaves_nothing(blobs, finished):
    writer = started(blobs, b"unwanted")
    if finished:
        writer.finish()
    writer.discard()
    writer.discard()
    assert all_keys(blobs) == []


def test_a_large_upload_streams_and_is_aborted_when_discarded(s3, bucket):
    writer = started(S3Blobs(f"s3://{bucket}"), LARGE)
    assert len(s3.unfinished_uploads(bucket)) == 1
    writer.discard()
    assert (s3.unfinished_uploads(bucket), s3.names(bucket)) == ([], [])
    assert "S3 upload" not in [thread.name for thread in threading.enumerate()]


def test_an_upload_that_s3_drops_fails_and_leaves_nothing(s3, bucket):
    writer = started(S3Blobs(f"s3://{bucket}"), LARGE)
    s3.client.delete_bucket(Bucket=bucket)
    with pytest.raises(OSError, match="S3"):
        writer.finish()
    writer.discard()
    assert "S3 upload" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("size", [10, len(LARGE)])
def test_a_missing_bucket_is_not_ready_and_fails_a_write(bucket, size):
    assert S3Blobs(f"s3://{bucket}").writable()
    blobs = S3Blobs("s3://never-made")
    assert not blobs.writable()
    with pytest.raises(OSError, match="S3") as caught:
        started(blobs, LARGE[:size]).finish()
    assert "127.0.0.1" not in caught.value.strerror


def test_kernels_reach_another_worker_until_their_pack_expires(blobs, tmp_path, monkeypatch):
    key = started(blobs, b"model").finish().key
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "first"))
    before = fetch_shared(blobs)
    cache.cached_file("kernel_1.o", lambda path: path.write_bytes(b"code"))
    share_new(blobs, before)
    blobs.expire_kernel_packs()

    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "second"))
    share_new(blobs, fetch_shared(blobs))
    assert (cache.entries_dir() / "kernel_1.o").read_bytes() == b"code"
    assert len(blobs.kernel_packs(cache.compiler_fingerprint())) == 1

    blobs.expire_kernel_packs(-60)
    assert (blobs.kernel_packs(cache.compiler_fingerprint()), all_keys(blobs)) == ([], [key])


def test_a_delete_does_not_use_the_bulk_call(s3, bucket, monkeypatch):
    with relaying(httpx2.URL(s3.environment["AWS_ENDPOINT_URL"])) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        blobs = S3Blobs(f"s3://{bucket}")
        blobs.delete(started(blobs, b"model").finish().key)
    assert not s3.names(bucket) and not [each for each in relay.requests if each.startswith(b"POST")]


def test_the_end_of_a_damaged_blob_is_withheld(blobs):
    blob, received = started(blobs, LARGE).finish(), []
    assert b"".join(blobs.verified(blob)) == LARGE
    with pytest.raises(LostBlobError, match="SHA-256"):
        received.extend(blobs.verified(replace(blob, sha256="0" * 64)))
    assert 0 < sum(map(len, received)) < len(LARGE)
