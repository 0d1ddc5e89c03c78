"""The worker functions, each of which labels one still image or video and returns its record."""

from dataclasses import dataclass
from functools import cache
from itertools import islice

import av

from pseudo_labels.boxes import compute_box_area, compute_box_iou, compute_mask_box
from pseudo_labels.images import read_ground_truth, read_rgb
from pseudo_labels.layout import DataLayout, find_matching_files
from pseudo_labels.models import DetrDetector, SamSegmenter
from pseudo_labels.records import Record
from pseudo_labels.tracking import count_confirmations, iter_tracks
from uvos_stream.errors import UsageError
from uvos_stream.structures.rle import encode_rle

_get_detector = cache(DetrDetector)
_get_segmenter = cache(SamSegmenter)


@dataclass(frozen=True)
class VideoSetConfig:
    """The labelling settings of one set of videos."""

    directory: str
    frame_stride: int
    """The interval, in frames, between labelled frames."""
    max_tracks: int
    is_fixed_camera: bool


VIDEO_SETS = {
    "davis17": VideoSetConfig("davis17/unlabelled", 1, 7, is_fixed_camera=False),
    "davis16": VideoSetConfig("davis16/train", 2, 4, is_fixed_camera=False),
    "everyday": VideoSetConfig("everyday", 3, 12, is_fixed_camera=True),
    "cameras": VideoSetConfig("cameras", 2, 10, is_fixed_camera=True),
}
FRAME_STRIDE_OVERRIDES = {
    "everyday-bottles": 12,
    "everyday-cars": 2,
    "everyday-aisle": 1,
    "everyday-classroom": 1,
}
MAX_TRACKS_OVERRIDES = {"cameras-highway": 30}


def annotate_video(layout: DataLayout, video_name: str) -> Record:
    """Detect and track the objects in `video_name`, `{set}-{stem}`, and return its record."""
    set_name, _, stem = video_name.partition("-")
    if not (config := VIDEO_SETS.get(set_name)):
        raise UsageError(
            f"The video name {video_name} must start with one of: {', '.join(VIDEO_SETS)}."
        )
    path = find_matching_files(layout.footage_root, f"{config.directory}/{stem}.*")[0]
    stride = FRAME_STRIDE_OVERRIDES.get(video_name, config.frame_stride)
    with av.open(str(path)) as container:
        sampled_frames = islice(container.decode(video=0), 0, None, stride)
        frames = [frame.to_ndarray(format="rgb24").astype("uint8") for frame in sampled_frames]
    detection_interval, min_score = (4, 0.5) if config.is_fixed_camera else (8, 0.7)
    detections = {
        index: _get_detector().detect_objects(frames[index], 512, min_score)
        for index in range(1, len(frames), detection_interval)
    }
    session = _get_segmenter().create_session(frames)
    tracks = iter_tracks(session, detections, config.is_fixed_camera)
    return {
        "path": path.relative_to(layout.footage_root).as_posix(),
        "height": session.height,
        "width": session.width,
        "frames": list(range(0, len(frames) * stride, stride)),
        "detections": {
            index * stride: frame_detections for index, frame_detections in detections.items()
        },
        "tracks": [
            detection
            | {"seed_frame": seed_index * stride}
            | count_confirmations(track, detections)
            | {"rle": {index * stride: encode_rle(track[index]) for index in sorted(track)}}
            for seed_index, detection, track in islice(
                tracks, MAX_TRACKS_OVERRIDES.get(video_name, config.max_tracks)
            )
        ],
    }


def annotate_coco(layout: DataLayout, record: Record) -> Record:
    """Return `record` with a SAM mask for each of its boxes, because COCO's polygons are coarse."""
    session = _get_segmenter().create_session([read_rgb(layout.data_root / record["path"])])
    instances = [
        instance | {"rle": encode_rle(session.segment_box(0, instance["xyxy"]))}
        for instance in record["things"]
    ]
    return record | {"height": session.height, "width": session.width, "things": instances}


def annotate_duts(layout: DataLayout, record: Record) -> Record:
    """Return `record` with the objects that are detected in its image.

    They are segmented only if the ground-truth mask may not be a single object.
    """
    rgb = read_rgb(layout.data_root / record["path"])
    ground_truth = read_ground_truth(layout.get_duts_mask_path(record["name"]))
    detections = _get_detector().detect_objects(rgb, 352, 0.7)
    instances = [
        detection
        for detection in detections
        if compute_box_area(detection["xyxy"]) > 0.005 * ground_truth.size
    ][:12]
    is_single_object = not instances or (
        len(instances) == 1
        and compute_box_iou(instances[0]["xyxy"], compute_mask_box(ground_truth)) > 0.8
    )
    if not is_single_object:
        session = _get_segmenter().create_session([rgb])
        for instance in instances:
            mask = session.segment_box(0, instance["xyxy"])
            overlap_ratio = float((mask & ground_truth).sum() / max(1, int(mask.sum())))
            instance |= {"rle": encode_rle(mask), "in_truth": round(overlap_ratio, 3)}
    return record | {
        "height": rgb.shape[0],
        "width": rgb.shape[1],
        "alone": is_single_object,
        "things": instances,
    }
