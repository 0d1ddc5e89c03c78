"""Tests that fingerprints classify an input as same, grown or changed."""

import os
import random

import pytest
from boto3.s3.transfer import TransferConfig

from uvos_stream.errors import InputError
from uvos_stream.storage.ranged_file import RangedFile
from uvos_stream.video.fingerprint import (
    Fingerprint,
    compare_fingerprint,
    compute_fingerprint,
    has_same_version,
    truncate_to_fingerprint,
    update_version,
)
from uvos_stream.video.inputs import find_source

DATA = random.Random(0).randbytes(500_000)


def write_source(path, data):
    path.write_bytes(data)
    os.utime(path, (0, random.randrange(2**30)))
    return find_source(path)


@pytest.mark.parametrize("size", [1000, len(DATA)])
@pytest.mark.parametrize(
    ("edit", "expected_state"),
    [
        (lambda data: data, "same"),
        (lambda data: data + b"more", "grown"),
        (lambda data: b"a length" + data[8:] + b"an index", "grown"),
        (lambda data: data[:-1], "changed"),
        (lambda data: b"!" + data[1:], "changed"),
        (lambda data: data[:-1] + b"!", "changed"),
        (lambda data: data[:-1] + b"!more", "changed"),
        (lambda data: data[: len(data) // 2] + b"!" + data[len(data) // 2 + 1 :], "changed"),
    ],
)
def test_compare_fingerprint_classifies_file_edits(tmp_path, size, edit, expected_state):
    fingerprint = compute_fingerprint(write_source(tmp_path / "a.mp4", DATA[:size]))
    assert (
        compare_fingerprint(write_source(tmp_path / "b.mp4", edit(DATA[:size])), fingerprint)
        == expected_state
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("appended_data", [b"", b"more"], ids=["same size", "longer"])
def test_edit_of_any_byte_after_header_is_detected(tmp_path, seed, appended_data):
    fingerprint = compute_fingerprint(write_source(tmp_path / "a.mp4", DATA))
    edited_data = bytearray(DATA + appended_data)
    edited_data[random.Random(seed).randrange(8192, len(DATA))] ^= 1
    assert (
        compare_fingerprint(write_source(tmp_path / "a.mp4", edited_data), fingerprint) == "changed"
    )


def test_edit_with_restored_mtime_is_detected(tmp_path):
    fingerprint = compute_fingerprint(write_source(path := tmp_path / "a.mp4", DATA))
    original_stat = path.stat()
    while path.stat().st_ctime_ns == original_stat.st_ctime_ns:  # ctime has a coarse resolution.
        path.write_bytes(DATA[:50_000] + b"edited" + DATA[50_006:])
        os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert compare_fingerprint(find_source(path), fingerprint) == "changed"


def test_replacement_of_any_frame_in_directory_is_detected(tmp_path):
    for frame_index in range(12):
        write_source(tmp_path / f"{frame_index}.jpg", DATA[frame_index : frame_index + 99])
    fingerprint = compute_fingerprint(find_source(tmp_path))
    for frame_index in range(12):
        write_source(tmp_path / f"{frame_index}.jpg", DATA[-99:])
        assert compare_fingerprint(find_source(tmp_path), fingerprint) == "changed"
        write_source(tmp_path / f"{frame_index}.jpg", DATA[frame_index : frame_index + 99])
        assert compare_fingerprint(find_source(tmp_path), fingerprint) == "same"


def test_legacy_fingerprint_without_content_hash_matches_input(tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(DATA)
    os.utime(path, (0, 1))
    fingerprint = Fingerprint(
        500000,
        1,
        "4e651b763e6da19e92d017f8325207d9",
        "52a5d4a071d82cae",
        "9c8ac45f75ff14bb6bed651c2be2e0ce",
    )
    assert has_same_version(find_source(path), fingerprint)
    assert compare_fingerprint(write_source(tmp_path / "copy.mp4", DATA), fingerprint) == "same"
    assert (
        compare_fingerprint(write_source(tmp_path / "longer.mp4", DATA + b"more"), fingerprint)
        == "grown"
    )


def read_source_bytes(source):
    with source.translate_storage_errors():
        return RangedFile(source.files[0]).read()


def test_pinned_file_is_read_up_to_pinned_size(tmp_path):
    listed_source = write_source(tmp_path / "a.ts", DATA[:1000])
    write_source(tmp_path / "a.ts", DATA[:200_000])
    pinned_source = listed_source.pin_size()
    fingerprint = compute_fingerprint(pinned_source)
    grown_source = write_source(tmp_path / "a.ts", DATA[:300_000])
    write_source(tmp_path / "a.ts", DATA)
    assert (
        read_source_bytes(pinned_source)
        == read_source_bytes(truncate_to_fingerprint(grown_source, fingerprint))
        == DATA[:200_000]
    )


@pytest.mark.parametrize(
    "new_data", [DATA[1:], DATA[:999], DATA[:10] + b"!" + DATA[11:1000]], ids=len
)
def test_read_of_overwritten_pinned_file_fails(tmp_path, new_data):
    pinned_source = write_source(tmp_path / "a.ts", DATA[:1000]).pin_size()
    write_source(tmp_path / "a.ts", new_data)
    with pytest.raises(InputError, match="changed while"):
        read_source_bytes(pinned_source)


def test_unchanged_version_matches_without_reading_file(tmp_path):
    source = write_source(tmp_path / "a.mp4", DATA)
    fingerprint = compute_fingerprint(source)
    (tmp_path / "a.mp4").unlink()
    assert compare_fingerprint(source, fingerprint) == "same"


def test_bucket_copy_matches_and_bucket_edit_is_detected(tmp_path, minio, bucket):
    fingerprint = compute_fingerprint(write_source(path := tmp_path / "a.mp4", DATA))
    copied_source = find_source(minio.upload_file(path, f"{bucket}/a.mp4"))
    assert compare_fingerprint(copied_source, fingerprint) == "same"
    fingerprint = update_version(fingerprint, copied_source)
    assert has_same_version(find_source(copied_source.uri), fingerprint)
    write_source(path, DATA[:50_000] + b"edited" + DATA[50_006:])
    assert (
        compare_fingerprint(find_source(minio.upload_file(path, copied_source.uri)), fingerprint)
        == "changed"
    )


@pytest.mark.parametrize("part_size", [0, 5 << 20])
def test_object_fingerprint_uses_bucket_checksum(tmp_path, minio, bucket, part_size):
    data = random.Random(0).randbytes(11 << 20)
    path = tmp_path / "a.mp4"

    def upload_source(content, name, chunk_size):
        path.write_bytes(content)
        config = TransferConfig(chunk_size or 1 << 30, multipart_chunksize=chunk_size or 1 << 30)
        minio.client.upload_file(str(path), bucket.removeprefix("s3://"), name, Config=config)
        return find_source(f"{bucket}/{name}")

    fingerprint = compute_fingerprint(upload_source(data, "a.mp4", part_size))
    assert (fingerprint.checksum.part_size, fingerprint.content_hash) == (part_size, None)
    assert compare_fingerprint(find_source(path), fingerprint) == "same"
    assert (
        compare_fingerprint(upload_source(data, "other-parts.mp4", 6 << 20), fingerprint) == "same"
    )
    assert (
        compare_fingerprint(upload_source(data + b"more", "a.mp4", part_size), fingerprint)
        == "grown"
    )
    assert (
        compare_fingerprint(
            upload_source(b"new" + data[3:] + b"more", "a.mp4", part_size), fingerprint
        )
        == "grown"
    )
    edited_source = upload_source(data[:50_000] + b"edited" + data[50_006:], "a.mp4", part_size)
    assert (
        compare_fingerprint(edited_source, fingerprint)
        == compare_fingerprint(find_source(path), fingerprint)
        == "changed"
    )
    assert not fingerprint.has_same_content(compute_fingerprint(edited_source))


def test_frame_directory_is_grown_only_if_frames_are_appended(tmp_path):
    for frame_index in range(1, 9):
        write_source(tmp_path / f"{frame_index}.jpg", DATA[frame_index : frame_index + 99])
    fingerprint = compute_fingerprint(find_source(tmp_path))
    write_source(tmp_path / "9.jpg", DATA[9:108])
    assert compare_fingerprint(find_source(tmp_path), fingerprint) == "grown"
    write_source(tmp_path / "0.jpg", DATA[:99])
    assert compare_fingerprint(find_source(tmp_path), fingerprint) == "changed"
