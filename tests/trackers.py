"""Helpers that run the real models on in-memory frames, with small views for speed."""

from collections import Counter
from functools import cache

import cv2
import numpy as np

from tests.clips import create_background, read_sample_frames
from uvos_stream.crf.postprocess import to_row
from uvos_stream.looks.batch_tracker import BatchTracker
from uvos_stream.looks.live_tracker import LiveTracker
from uvos_stream.looks.schedule import LookSchedule
from uvos_stream.models.file import find_model
from uvos_stream.models.load import load_runtime
from uvos_stream.settings import Settings
from uvos_stream.structures import Frame, FrameInfo, compute_iou

SMALL_VIEW_SETTINGS = {"device": "cpu", "looks.close_patches": 100, "looks.wide_patches": 100}
FULL_VIEW_SETTINGS = {"looks.close_patches": 300, "looks.wide_patches": 375}


class InMemoryReader:
    """A stand-in for `VideoReader` that serves a list of (H, W, 3) images."""

    def __init__(self, images, cuts=(), frame_rate=24, missing_positions=()):
        self.frame_rate = frame_rate
        self.shot_starts = [0, *cuts]
        self.frame_count = len(images)
        self.frames = [
            Frame(
                FrameInfo(
                    position,
                    position,
                    position,
                    position / frame_rate,
                    *pixels.shape[:2],
                    cut=position in self.shot_starts,
                ),
                pixels,
            )
            for position, pixels in enumerate(images)
            if position not in missing_positions
        ]

    def __len__(self):
        return self.frame_count

    def iter_frames(self, start, stop):
        return (frame for frame in self.frames if start <= frame.info.position < stop)


class CountingRuntime:
    """A runtime wrapper that counts the `encode_view` calls for each distinct view."""

    def __init__(self, runtime):
        self.runtime = runtime
        self.encode_counts = Counter()

    def __getattr__(self, name):
        return getattr(self.runtime, name)

    def encode_view(self, view, **options):
        self.encode_counts[view.pixels.tobytes(), view.motion.tobytes()] += 1
        return self.runtime.encode_view(view, **options)


@cache
def load_cockatoo_frames():
    return read_sample_frames(100)


@cache
def _load_cached_runtime(model):
    return load_runtime(model, Settings(device="cpu"))


def load_tracker_components(overrides=None):
    settings = Settings.from_layers(overrides=SMALL_VIEW_SETTINGS | (overrides or {}))
    model = find_model(settings.model)
    return CountingRuntime(_load_cached_runtime(model)), model, settings


def run_batch_tracker(reader, overrides=None, tracker_per_block=False):
    """Track the frames of `reader`, and return the rows and the `CountingRuntime`.

    With `tracker_per_block`, each block gets a new tracker.
    """
    runtime, model, settings = load_tracker_components(overrides)
    schedule = LookSchedule(model, settings, reader.frame_rate)
    frame_count = len(reader)
    estimates = []
    overlap_masks = None
    for span in schedule.blocks(frame_count) if tracker_per_block else [range(frame_count)]:
        edges = span.start, span.stop
        tracker = BatchTracker(
            runtime, schedule, *edges, frame_count, reader.shot_starts, overlap_masks
        )
        estimates += (
            tracker.push(schedule.read(reader, *edges, reader.shot_starts)) + tracker.finish()
        )
        overlap_masks = tracker.handover
    return [to_row(estimate, "video", settings.crf) for estimate in estimates], runtime


def run_live_tracker(reader, overrides=None):
    runtime, model, settings = load_tracker_components(overrides)
    tracker = LiveTracker(runtime, model, settings)
    return [to_row(tracker.step(frame), "video", settings.crf) for frame in reader.frames], runtime


def create_passing_subject_frames(frame_count, subject_frames):
    """Return `frame_count` frames of a static background that the cockatoo crosses.

    The cockatoo is visible only at the indices in `subject_frames`.
    """
    bird_image = load_cockatoo_frames()[0]
    bird_mask = run_batch_tracker(InMemoryReader([bird_image]))[0][0].mask()
    noise = cv2.resize(np.random.default_rng(0).integers(0, 50, (45, 80), np.uint8), (320, 180))
    images = [create_background(1, 180, 320) // 2 + noise[..., None]] * frame_count
    for frame_index in subject_frames:
        shift = 3 * (frame_index - subject_frames[0])
        images[frame_index] = np.where(
            np.roll(bird_mask, shift, 1)[..., None],
            np.roll(bird_image, shift, 1),
            images[frame_index],
        )
    return images


def match_ground_truth(row, ground_truth):
    """Map each subject id in `row` to its id in the (H, W) `ground_truth`, or to None.

    A match requires an IoU above 0.6.
    """
    ground_truth_ids = np.unique(ground_truth)[1:].tolist()
    return {
        subject.id: next(
            (
                true_id
                for true_id in ground_truth_ids
                if compute_iou(subject.mask(), ground_truth == true_id) > 0.6
            ),
            None,
        )
        for subject in row.subjects
    }


def composite_scene(positions_by_frame, cutouts, background):
    """Paste the RGBA `cutouts` onto `background`, and return the frames and their id maps.

    `positions_by_frame[i]` has each cutout's top-left (x, y) in frame `i`, or None if it is absent.
    """
    images = []
    ground_truths = []
    for corners in positions_by_frame:
        image = background.copy()
        ground_truth = np.zeros(background.shape[:2], np.uint8)
        for subject_id, (corner, cutout) in enumerate(zip(corners, cutouts, strict=True), 1):
            if corner:
                shift = np.float32([[1, 0, corner[0]], [0, 1, corner[1]]])
                layer = cv2.warpAffine(cutout, shift, ground_truth.shape[::-1])
                is_opaque = layer[..., 3] > 127
                image[is_opaque] = layer[is_opaque, :3]
                ground_truth[is_opaque] = subject_id
        images.append(image)
        ground_truths.append(ground_truth)
    return images, ground_truths
