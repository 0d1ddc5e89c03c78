"""Benchmarks of hints and text prompts."""

import json
import zlib
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean

import cv2
import numpy as np
from pycocotools.coco import COCO

from benchmarks.subjects.clips import Clip, SegmentationRequest
from benchmarks.subjects.result import MIN_MATCH_IOU, Check, check_minimum
from pseudo_labels.records import read_records
from tests.clips import find_innermost_point
from uvos_stream.labels.mask_file import VOID_ID
from uvos_stream.metrics.objects import score_sequence
from uvos_stream.structures import compute_iou, compute_overlap_ratio
from uvos_stream.train.job import read_recipe

TEXT_PROMPT_CASES = {
    "davis16/train/horsejump-low.mp4": {"horse": [1], "person": [2], "giraffe": []},
    "everyday/cars.mp4": {"car": None, "vehicle": None, "person": []},
    "everyday/aisle.mp4": {"person": None, "dog": []},
    "everyday/classroom.mp4": {"people": None},
    "everyday/signer-book.mkv": {"person": None, "teapot": []},
}
"""The pseudo-label ids that each text prompt should select, by video. None means all ids."""
MIN_PERSON_AREA_FRACTION = 0.01


@dataclass(frozen=True)
class StillImageClip(Clip):
    annotation_path: Path | None = None
    """The COCO annotation file that lists the image."""


def add_hints(clip, hint_type, directory):
    """Return a copy of `clip` with a hint for each ground-truth object, written to `directory`.

    The hint is the object's first mask if `hint_type` is `mask`, and otherwise its innermost point.
    """
    hints = []
    seen_ids = {0, VOID_ID}
    for frame_index in clip.ground_truth.paths:
        id_map = clip.ground_truth[frame_index]
        for object_id in sorted(set(np.unique(id_map).tolist()) - seen_ids):
            seen_ids.add(object_id)
            mask = (id_map == object_id).view(np.uint8)
            hint = {"id": object_id, "frame": frame_index}
            if hint_type == "mask":
                cv2.imwrite(path := directory / f"{clip.name}-{object_id}.png", 255 * mask)
                hints.append(hint | {"mask": path.name})
            else:
                hints.append(hint | {"points": [find_innermost_point(mask)]})
    (path := directory / f"{clip.name}-{hint_type}.json").write_text(json.dumps(hints))
    return replace(clip, request=replace(clip.request, hints=path))


def evaluate_hints(results, hint_type, target):
    all_jf_scores = []
    all_first_frame_ious = []
    for result in results:
        id_map_pairs = [(row.id_map(), gt_id_map) for row, gt_id_map in result.iter_labelled_rows()]
        score = score_sequence(id_map_pairs[1:-1], match_ids=False)
        jf_scores = [object_score.metrics["jf_mean"] for object_score in score.objects.values()]
        all_jf_scores += jf_scores
        id_map, gt_id_map = id_map_pairs[0]
        first_frame_ious = [
            compute_iou(id_map == object_id, gt_id_map == object_id)
            for object_id in score.objects
            if object_id in gt_id_map
        ]
        all_first_frame_ious += first_frame_ious
        jf_text, first_frame_text = (
            " ".join(f"{value:.0f}" for value in values)
            for values in (jf_scores, np.multiply(first_frame_ious, 100))
        )
        yield f"{result.clip}objects {jf_text}; J on the first frame {first_frame_text}"
    fps = sum(len(result.rows) for result in results) / sum(result.cpu_s for result in results)
    yield (
        f"J on the first frame {100 * fmean(all_first_frame_ious):.1f}; "
        f"{fps:.1f} frames/s on one core"
    )
    name = f"from each object's first {hint_type}, semi-supervised J&F"
    yield (
        check_minimum(name, fmean(all_jf_scores), target)
        if target
        else Check(name, f"{fmean(all_jf_scores):.1f}", None)
    )


def create_text_prompt_clips(catalogue):
    """Return each clip of `TEXT_PROMPT_CASES` without a prompt, and then with each prompt."""
    clips = []
    for pattern, text_prompts in TEXT_PROMPT_CASES.items():
        (clip,) = catalogue.find_pseudo_labelled_clips(pattern)
        clips += [clip, *(clip.with_options(find=prompt) for prompt in text_prompts)]
    return clips


def evaluate_text_prompts(results):
    expectations = [
        expected_ids
        for ids_by_prompt in TEXT_PROMPT_CASES.values()
        for expected_ids in ("baseline", *ids_by_prompt.values())
    ]
    baseline_cpu_s = 0
    prompted_cpu_s = 0
    baseline_result = None
    for result, expected_ids in zip(results, expectations, strict=True):
        if expected_ids == "baseline":
            baseline_result = result
            continue
        baseline_cpu_s += baseline_result.cpu_s
        prompted_cpu_s += result.cpu_s
        if expected_ids == []:
            masked_count = sum(bool(row.area) for row in result.rows)
            yield Check(
                f"{result.clip.name}, frames with a mask", str(masked_count), not masked_count
            )
            continue
        mask_pairs = [
            (row.mask(), np.isin(id_map, expected_ids) if expected_ids else id_map > 0)
            for row, id_map in result.iter_labelled_rows()
        ]
        mean_j = 100 * fmean(
            compute_iou(mask, gt_mask) for mask, gt_mask in mask_pairs if gt_mask.any()
        )
        yield check_minimum(f"{result.clip.name}, {len(result.subject_ids)} ids, J", mean_j, 70)
    yield check_minimum(
        "throughput with text prompts, as a percentage of that without",
        100 * baseline_cpu_s / prompted_cpu_s,
        50,
    )


def find_held_out_stills(catalogue):
    """Return the COCO images that training holds out, with their original annotation files."""
    held_out_fraction = read_recipe("rgbl", {}).data.held_stills
    data_directory = catalogue.label_directory.parent
    return [
        StillImageClip(
            record["name"],
            SegmentationRequest(data_directory / record["path"], find="person"),
            annotation_path=data_directory / record["listing"],
        )
        for record in read_records(data_directory / "labels/coco.jsonl")
        if zlib.crc32(record["name"].encode()) < held_out_fraction * 2**32
    ]


@cache
def _load_coco(annotation_path):
    with redirect_stdout(None):
        return COCO(annotation_path)


def _read_person_masks(still):
    """Return the bool mask (H, W) and the crowd flag of each person annotation of `still`."""
    coco = _load_coco(still.annotation_path)
    image_id = next(
        image_id
        for image_id, image in coco.imgs.items()
        if Path(image["file_name"]).stem == still.name
    )
    return [
        (coco.annToMask(annotation) > 0, bool(annotation.get("iscrowd")))
        for annotation in coco.imgToAnns[image_id]
        if coco.cats[annotation["category_id"]]["name"] == "person" and annotation["segmentation"]
    ]


def evaluate_person_detection(results):
    recall_flags = []
    precision_flags = []
    for result in results:
        masks = [subject.mask() for subject in result.rows[0].subjects]
        annotations = _read_person_masks(result.clip)
        large_gt_masks = [
            gt_mask
            for gt_mask, is_crowd in annotations
            if gt_mask.mean() > MIN_PERSON_AREA_FRACTION and not is_crowd
        ]
        recall_flags += [
            any(compute_iou(mask, gt_mask) >= MIN_MATCH_IOU for mask in masks)
            for gt_mask in large_gt_masks
        ]
        precision_flags += [
            any(compute_iou(mask, gt_mask) >= MIN_MATCH_IOU for gt_mask, _ in annotations)
            for mask in masks
            if not any(
                is_crowd and compute_overlap_ratio(mask, gt_mask) > 0.5
                for gt_mask, is_crowd in annotations
            )
        ]
    yield (
        f"{len(results)} still images, {len(recall_flags)} people over 1% of the image, "
        f"{len(precision_flags)} masks"
    )
    yield check_minimum("--find person, recall in percent", 100 * fmean(recall_flags), 85)
    yield check_minimum("--find person, precision in percent", 100 * fmean(precision_flags), 90)
