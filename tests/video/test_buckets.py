"""Tests of reading video from a real S3 server: range requests, versioning and outages."""

import threading

import numpy as np
import pytest

from tests.clips import create_numbered_frame, open_reader, read_frame_number, write_video
from uvos_stream.errors import InputError
from uvos_stream.storage import files, ranged_file
from uvos_stream.storage.s3 import S3Store
from uvos_stream.storage.store import OutageError
from uvos_stream.video.fingerprint import compute_fingerprint

FRAME_COUNT = 480


@pytest.fixture(scope="module")
def clip_path(tmp_path_factory):
    """An MP4 of several megabytes, with its `moov` box at the end."""
    noise = np.random.default_rng(0).integers(0, 40, (7, 96, 168, 3), np.uint8)
    images = (
        create_numbered_frame(index, 96, 168) // 6 * 5 + noise[index % 7]
        for index in range(FRAME_COUNT)
    )
    options = {"preset": "ultrafast", "crf": "12", "g": "24"}
    return write_video(tmp_path_factory.mktemp("clip") / "a.mp4", images, options=options)


@pytest.fixture
def response_sizes(monkeypatch):
    """The size in bytes of each response to a range request."""
    sizes = []
    read_range = S3Store.read_range

    def read_and_record_range(*args):
        data = read_range(*args)
        sizes.append(len(data))
        return data

    monkeypatch.setattr(S3Store, "read_range", read_and_record_range)
    return sizes


def test_full_read_fetches_mp4_about_once(clip_path, minio, bucket, response_sizes):
    file_size = clip_path.stat().st_size
    with open_reader(minio.upload_file(clip_path, f"{bucket}/a.mp4")) as reader:
        assert sum(response_sizes) < 0.1 * file_size
        compute_fingerprint(reader.source)
        ranged_file._block_cache.clear()  # Simulate a read on another node.
        assert [read_frame_number(frame.pixels) for frame in reader.iter_frames()] == list(
            range(FRAME_COUNT)
        )
    assert file_size <= sum(response_sizes) < 1.15 * file_size
    assert len(response_sizes) < 60


def test_short_time_range_fetches_small_fraction_of_file(clip_path, minio, bucket, response_sizes):
    with open_reader(minio.upload_file(clip_path, f"{bucket}/a.mp4"), start=15, end=16) as reader:
        assert [read_frame_number(frame.pixels) for frame in reader.iter_frames()] == list(
            range(360, 384)
        )
    assert sum(response_sizes) < 0.2 * clip_path.stat().st_size


def test_read_fails_if_object_is_replaced(clip_path, minio, bucket):
    with open_reader(minio.upload_file(clip_path, f"{bucket}/a.mp4")) as reader:
        list(reader.iter_frames(0, 10))
        files.write_bytes(reader.source.uri, clip_path.read_bytes()[::-1])
        with pytest.raises(InputError, match="changed while it was being read"):
            list(reader.iter_frames(10))


def test_outage_is_retried_and_not_treated_as_end_of_file(clip_path, minio, bucket, monkeypatch):
    with open_reader(minio.upload_file(clip_path, f"{bucket}/a.mp4")) as reader:
        minio.stop_process()
        restart_timer = threading.Timer(1, minio.start_process)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(files, "RETRY_TIMEOUT_S", 0)
                with pytest.raises(OutageError, match="does not respond"):
                    list(reader.iter_frames())
        finally:
            restart_timer.start()
        frame_numbers = [read_frame_number(frame.pixels) for frame in reader.iter_frames()]
        restart_timer.join()
        assert (frame_numbers, reader.damage) == (list(range(FRAME_COUNT)), None)
