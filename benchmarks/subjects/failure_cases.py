"""Regression checks for known failure cases on everyday footage.

Each `evaluate_` function takes a list of `ClipResult`, and yields report lines and checks.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict

import cv2
import numpy as np

from benchmarks.subjects import synthetic_clips
from benchmarks.subjects.result import Check
from uvos_stream.structures import compute_iou

EXPECTED_VISITS_S = [(6.0, 19.4), (22.8, 44.4)]
VISIT_TOLERANCE_S = 0.6
"""Approximately the time that a person takes to cross the frame border."""
MIN_VEHICLE_AREA = 50


def evaluate_signers(results):
    totals = defaultdict(lambda: np.zeros(4, int))
    for result in results:
        recalls = np.array(_compute_person_recalls(result))
        failed_frame_count = np.sum(recalls < 0.75)
        id_count = len(result.subject_ids)
        yield (
            f"{result.clip}failed frames {failed_frame_count}/{len(recalls)}, "
            f"min recall {recalls.min():.0%}, {id_count} ids"
        )
        variant = result.clip.name.partition(" ")[2]
        totals[f"signers {variant}".strip()] += failed_frame_count, len(recalls), id_count != 1, 1
    for name, (failed_frame_count, frame_count, failed_clip_count, clip_count) in totals.items():
        yield Check(
            f"{name}, frames with recall under 75%",
            f"{failed_frame_count} of {frame_count}",
            failed_frame_count == 0,
        )
        yield Check(
            f"{name}, clips without exactly one id",
            f"{failed_clip_count} of {clip_count}",
            failed_clip_count == 0,
        )


def _compute_person_recalls(result):
    """Return the fraction of the person's pixels that the mask covers in each frame of `result`.

    Between two labelled frames, the ground truth is the intersection of their masks.
    """
    person_masks = {
        row.frame: id_map == 1 for row, id_map in result.iter_labelled_rows() if (id_map == 1).any()
    }
    labelled_frames = list(person_masks)
    recalls = []
    for row in result.rows:
        previous_frame = labelled_frames[max(bisect_right(labelled_frames, row.frame) - 1, 0)]
        next_frame = labelled_frames[
            min(bisect_left(labelled_frames, row.frame), len(labelled_frames) - 1)
        ]
        recalls.append(row.mask()[person_masks[previous_frame] & person_masks[next_frame]].mean())
    return recalls


def evaluate_text_overlays(results):
    for result in results:
        name = result.clip.name
        animal_mask = result.clip.ground_truth[0]
        background_mask = cv2.dilate(animal_mask, np.ones((15, 15), np.uint8)) == 0
        recalls = []
        text_coverages = []
        for row in result.rows:
            mask = row.mask()
            text_region = synthetic_clips.get_text_region(name, row.frame)
            recalls.append(mask[animal_mask > 0].mean())
            text_coverages.append(mask[text_region][background_mask[text_region]].mean())
        measurement = f"min recall {min(recalls):.0%}, {len(result.subject_ids)} ids"
        has_passed = min(recalls) >= 0.75 and len(result.subject_ids) == 1
        yield Check(f"{name}, animal segmented in every frame", measurement, has_passed)
        yield Check(
            f"{name}, text excluded",
            f"max coverage {max(text_coverages):.0%}",
            max(text_coverages) < 0.05,
        )


def evaluate_letterboxing(results):
    plain_result, letterboxed_result = results
    content_rows = np.s_[synthetic_clips.BAR_HEIGHT : -synthetic_clips.BAR_HEIGHT]
    js = []
    bar_pixel_count = 0
    for plain_row, row in zip(plain_result.rows, letterboxed_result.rows, strict=True):
        content_mask = row.mask()[content_rows]
        js.append(100 * compute_iou(content_mask, plain_row.mask()))
        bar_pixel_count += row.area - content_mask.sum()
    # The two files are encoded separately, so their pixels differ slightly.
    is_match = (
        np.mean(js) >= 90 and plain_result.subject_ids == letterboxed_result.subject_ids != []
    )
    measurement = (
        f"J {np.mean(js):.1f}, min {min(js):.1f}; "
        f"ids {plain_result.subject_ids} and {letterboxed_result.subject_ids}"
    )
    yield Check("bars, masks match the clip without bars", measurement, is_match)
    yield Check("bars, mask pixels in the bars", str(bar_pixel_count), bar_pixel_count == 0)


def evaluate_bottles(results):
    (result,) = results
    has_passed = result.has_stable_ids and result.recall_percent >= 95
    yield Check(
        "bottles, stable ids for all bottles and arms", result.describe_tracks(), has_passed
    )


def evaluate_people(results):
    for result in results:
        name = result.clip.name
        has_passed = result.has_stable_ids and result.recall_percent == 100
        yield Check(f"{name}, one id per person", result.describe_tracks(), has_passed)


def evaluate_room(results):
    (result,) = results
    timestamps_by_id = defaultdict(list)
    for row in result.rows:
        for subject in row.subjects:
            timestamps_by_id[subject.id].append(row.time_s)
    visits = [(timestamps[0], timestamps[-1]) for timestamps in timestamps_by_id.values()]
    has_expected_visits = len(visits) == 2 and np.allclose(
        visits, EXPECTED_VISITS_S, rtol=0, atol=VISIT_TOLERANCE_S
    )
    yield f"{result.clip}{result.describe_tracks()}"
    measurement = ", ".join(f"{start_s:.1f}-{end_s:.1f} s" for start_s, end_s in visits)
    yield Check(
        "room, exactly two visits", measurement, has_expected_visits and result.has_stable_ids
    )


def evaluate_cars(results):
    (result,) = results
    has_passed = len(result.subject_ids) == 4 and result.has_stable_ids
    yield Check("cars, four subjects", result.describe_tracks(), has_passed)


def evaluate_highway(results):
    """Check the recall of vehicles, which are the connected components of the ground truth.

    A vehicle counts as detected if the mask covers at least half of it.
    """
    (result,) = results
    empty_frame_count = 0
    detection_flags = []
    for row, id_map in result.iter_labelled_rows():
        _, components = cv2.connectedComponents((id_map == 1).view(np.uint8))
        areas = np.bincount(components.ravel())[1:]
        covered_areas = np.bincount(components[row.mask()], minlength=len(areas) + 1)[1:]
        detection_flags += (2 * covered_areas >= areas)[areas >= MIN_VEHICLE_AREA].tolist()
        empty_frame_count += row.area == 0 and len(areas) > 0
    yield f"{result.clip}J {result.mean_j:.1f}, {len(result.subject_ids)} ids"
    yield Check(
        "highway, empty frames",
        f"{empty_frame_count} of {len(result.rows)}",
        empty_frame_count == 0,
    )
    recall = np.mean(detection_flags)
    yield Check("highway, vehicle recall", f"{recall:.0%} (target 90%)", recall >= 0.9)


def evaluate_id_stability(results):
    for result in results:
        yield Check(
            f"{result.clip.name}, one id per subject",
            result.describe_tracks(),
            result.has_stable_ids,
        )


def evaluate_scenery(results):
    total_masked_count = 0
    total_frame_count = 0
    for result in results:
        masked_count = sum(row.area > 0 for row in result.rows)
        total_masked_count += masked_count
        total_frame_count += len(result.rows)
        yield (
            f"{result.clip}{masked_count}/{len(result.rows)} frames, {len(result.subject_ids)} ids"
        )
    false_positive_rate = total_masked_count / total_frame_count
    yield Check(
        "scenery, frames with a mask",
        f"{false_positive_rate:.1%} (target 5%)",
        false_positive_rate <= 0.05,
    )
