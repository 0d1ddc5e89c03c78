import random

import numpy as np
import pytest

from tests.trackers import InMemoryReader
from uvos_stream.looks.schedule import LookSchedule
from uvos_stream.models.file import find_model
from uvos_stream.settings import PRESETS, Settings


def create_schedule(frame_rate, preset="balanced"):
    return LookSchedule(
        find_model("rgbl"), Settings.from_layers(overrides={"preset": preset}), frame_rate
    )


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("frame_rate", [0.01, 2, 12, 20, 23.976, 30, 60, 240, 10_000])
def test_blocks_partition_video_and_align_to_detection_keyframes(frame_rate, preset):
    schedule = create_schedule(frame_rate, preset)
    rng = random.Random(0)
    assert 48 <= schedule.block_frames <= 192
    assert 4 <= schedule.lead_in <= 210 * schedule.step
    for frame_count in [0, 1, *rng.sample(range(2000), 20)]:
        blocks = schedule.blocks(frame_count)
        assert [position for block in blocks for position in block] == list(range(frame_count))
        assert all(
            schedule.context(block, frame_count).start % schedule.wide_step == 0 for block in blocks
        )
        assert all(0.5 <= len(block) / schedule.block_frames < 1.5 for block in blocks[1:])


def test_short_clip_has_one_block_and_sample_clip_has_two():
    assert len(create_schedule(24).blocks(104)) == 1
    assert len(create_schedule(20).blocks(280)) == 2


def test_span_context_reads_only_keyframes_cue_frames_and_cuts():
    reader = InMemoryReader([np.zeros((2, 2, 3), np.uint8)] * 500, cuts=[101])
    positions = [frame.info.position for frame in create_schedule(24).read(reader, 144, 150)]
    context_positions = [*range(72, 144), *range(288, 321)]
    cue_positions = {
        position
        for position in context_positions
        if position % create_schedule(24).wide_step in (2, 6)
    }
    assert positions == sorted({101, *context_positions[::4], *cue_positions, *range(144, 288)})
