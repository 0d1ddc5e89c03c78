"""The disk, S3 and GCS backends have the same semantics."""

import errno
import hashlib
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import find_free_port, wait_for_http
from uvos_stream.errors import UsageError
from uvos_stream.storage import files
from uvos_stream.storage.ranged_file import RangedFile
from uvos_stream.storage.store import (
    ConflictError,
    Md5Checksum,
    NotFoundError,
    OutageError,
    StorageError,
)

# The GCS emulator ignores preconditions.
requires_preconditions = pytest.mark.parametrize("root_uri", ["disk", "s3"], indirect=True)


@pytest.fixture(scope="module")
def gcs_emulator_url():
    port = str(find_free_port())
    command = ["-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1", "--port", port]
    options = ["--in-memory", "--quiet", "--default-bucket", "test"]
    with subprocess.Popen([sys.executable, *command, *options]) as process:
        try:
            wait_for_http(f"http://127.0.0.1:{port}/", process)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(params=["disk", "s3", "gs"])
def root_uri(request, tmp_path, monkeypatch):
    if request.param == "gs":
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", request.getfixturevalue("gcs_emulator_url"))
        return f"gs://test/{uuid.uuid4().hex}"
    return tmp_path.as_posix() if request.param == "disk" else request.getfixturevalue("bucket")


def test_file_can_be_written_read_listed_and_deleted(root_uri):
    uri = f"{root_uri}/a b/ü%20#.bin"
    files.write_bytes(uri, b"old")
    files.write_bytes(uri, b"0123456789")
    assert files.read_bytes(uri) == b"0123456789"
    assert files.read_range(files.get_file_info(uri), 7, 99) == b"789"
    assert list(files.iter_files(root_uri)) == [files.get_file_info(uri)]
    assert files.get_file_info(f"{root_uri}/a b") is None
    files.delete_file(uri)
    files.delete_file(uri)
    assert files.get_file_info(uri) is None
    with pytest.raises(NotFoundError):
        files.read_bytes(uri)


def test_iter_files_yields_uris_in_lexicographic_order(root_uri):
    names = ["a.mp4", "a/1.png", "a0", "b/c/d"]
    for name in names:
        files.write_bytes(f"{root_uri}/{name}", b"")
    assert [file_info.uri for file_info in files.iter_files(root_uri)] == [
        f"{root_uri}/{name}" for name in names
    ]
    assert list(files.iter_files(f"{root_uri}/missing")) == []


def test_iter_files_follows_pagination(bucket):
    uris = [f"{bucket}/{index:04}" for index in range(1003)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda uri: files.write_bytes(uri, b""), uris))
    assert [file_info.uri for file_info in files.iter_files(bucket)] == uris


@requires_preconditions
def test_create_file_does_not_overwrite_existing_file(root_uri):
    assert files.create_file(f"{root_uri}/job", b"first")
    assert not files.create_file(f"{root_uri}/job", b"second")
    assert files.read_bytes(f"{root_uri}/job") == b"first"


@requires_preconditions
def test_concurrent_replace_version_succeeds_exactly_once(root_uri):
    files.write_bytes(uri := f"{root_uri}/record", b"old")
    _, version = files.read_with_version(uri)
    with ThreadPoolExecutor(8) as pool:
        results = list(
            pool.map(lambda index: files.replace_version(uri, bytes([index]), version), range(8))
        )
    assert sum(results) == 1
    assert files.read_bytes(uri) == bytes([results.index(True)])


@requires_preconditions
def test_delete_version_keeps_replaced_file(root_uri):
    files.write_bytes(uri := f"{root_uri}/a", b"old")
    (stale_info,) = files.iter_files(root_uri)
    files.write_bytes(uri, b"newer")
    files.delete_version(stale_info)
    assert files.read_bytes(uri) == b"newer"


def test_move_file_replaces_target_and_deletes_source(root_uri):
    source = f"{root_uri}/a b/ü%20#"
    target = f"{root_uri}/b/c"
    files.write_bytes(target, b"old")
    assert files.replace_version(target, b"newer", files.read_with_version(target)[1])
    files.write_bytes(source, b"newest")
    files.move_file(source, target)
    with pytest.raises(NotFoundError):
        files.move_file(source, target)
    assert files.read_bytes(target) == b"newest"
    files.delete_version(files.get_file_info(target))
    assert files.get_file_info(target) is None


@pytest.mark.parametrize("backend", ["disk", "disk without hard links", "s3"])
def test_concurrent_create_file_succeeds_exactly_once(backend, tmp_path, request, monkeypatch):
    def reject_hard_link(*_, **__):
        raise OSError(errno.EPERM, "hard links are not supported, as on exFAT")

    if backend == "disk without hard links":
        monkeypatch.setattr(os, "link", reject_hard_link)
    uri = f"{request.getfixturevalue('bucket') if backend == 's3' else tmp_path}/job"
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda index: files.create_file(uri, bytes([index])), range(8)))
    assert sum(results) == 1
    assert files.read_bytes(uri) == bytes([results.index(True)])


@requires_preconditions
def test_read_range_rejects_replaced_version(root_uri):
    files.write_bytes(f"{root_uri}/a", b"old")
    stale_info = files.get_file_info(f"{root_uri}/a")
    files.write_bytes(f"{root_uri}/a", b"newer")
    with pytest.raises(ConflictError):
        files.read_range(stale_info, 0, 2)


def test_ranged_file_supports_seek_and_read(root_uri):
    data = os.urandom(300_000)
    files.write_bytes(f"{root_uri}/a", data)
    file = RangedFile(files.get_file_info(f"{root_uri}/a"))
    for start, size in [(0, 5), (32_760, 100_000), (299_990, 99), (400_000, 1), (1, 299_999)]:
        file.seek(start)
        assert file.read(size) == data[start : start + size]
    assert (file.seek(-4, os.SEEK_END), file.read()) == (299_996, data[-4:])


def test_write_to_full_disk_keeps_old_file_and_removes_temporary_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    files.write_bytes(f"{tmp_path}/a", b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(StorageError, match="No space left"):
        files.write_bytes(f"{tmp_path}/a", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_check_bucket_rejects_missing_bucket_and_invalid_credentials(bucket, monkeypatch):
    files.check_bucket(f"{bucket}/not/there/yet")
    with pytest.raises(UsageError, match="no such bucket"):
        files.check_bucket(f"{bucket}-not")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(UsageError, match="AWS_SECRET_ACCESS_KEY") as exc_info:
        files.check_bucket(f"{bucket}/a.mp4")
    assert "wrong-secret" not in str(exc_info.value)


def test_outage_is_retried_with_backoff_until_timeout(bucket, monkeypatch):
    delays_s = []
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{find_free_port()}")
    monkeypatch.setattr(files.time, "sleep", delays_s.append)
    monkeypatch.setattr(files.time, "monotonic", lambda: sum(delays_s))
    with pytest.raises(OutageError, match="does not respond"):
        files.read_bytes(f"{bucket}/a")
    assert 40 < sum(delays_s) < 90
    assert delays_s[0] <= 0.1 < 2 <= delays_s[-1]


def test_read_checksum_returns_md5_for_bucket_and_none_for_disk(root_uri):
    files.write_bytes(f"{root_uri}/a", b"rows")
    expected = Md5Checksum(0, hashlib.md5(b"rows").hexdigest()) if "://" in root_uri else None
    assert files.read_checksum(files.get_file_info(f"{root_uri}/a")) == expected
