"""Fuzz tests: a file with mutated bytes either yields frames or raises `InputError`."""

import random
from contextlib import suppress

import numpy as np
import pytest

from tests.clips import iter_numbered_frames, open_reader, write_video
from uvos_stream.errors import InputError

REPLACEMENT_BYTES = [bytes(4), b"\xff" * 4, b"\x7f\xff\xff\xff", b"\0\0\0\1", b"", b"!" * 9]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.h264"])
def test_mutated_file_does_not_crash_reader(tmp_path, name):
    path = write_video(tmp_path / name, iter_numbered_frames(30, 32, 48))
    rng = random.Random(0)
    original_data = path.read_bytes()
    success_count = 0
    for _ in range(40):
        data = bytearray(original_data)
        for _ in range(rng.choice([1, 8])):
            offset = rng.randrange(rng.choice([64, len(data)]))
            data[offset : offset + 4] = rng.choice(REPLACEMENT_BYTES)
        path.write_bytes(data)
        with suppress(InputError), open_reader(path) as reader:
            times_s = [frame.info.time_s for frame in reader.iter_frames(rng.choice([0, 15]))]
            assert (np.diff(times_s) >= 0).all()
            assert reader.frame_rate > 0
            success_count += 1
    assert success_count
