"""The selection, in `choices.yaml`, of the pseudo-labelled tracks that are subjects."""

from dataclasses import dataclass
from pathlib import Path

from pseudo_labels.boxes import XYXY, compute_box_iou, compute_mask_box
from pseudo_labels.records import Record, decode_mask
from uvos_stream.config import read_yaml

TrackGroups = list[list[int]]
"""For each instance, the indices of the tracks whose union it is."""


@dataclass(frozen=True)
class SubjectSelection:
    """The split and the subjects of one video."""

    split: str
    subjects: TrackGroups
    anchors: list[list[int]]
    """For each track index, a frame number and the track's box in it at the time of selection."""

    def match_subjects(self, video_record: Record) -> TrackGroups | None:
        """Return `subjects` as track indices in `video_record`, matched by anchor box IoU.

        Return None if a selected track has no match, or if two match the same track.
        """
        matched_indices = {}
        for track_index in (index for group in self.subjects for index in group):
            frame_number, *anchor_box = self.anchors[track_index]
            ious = [
                compute_box_iou(_compute_track_box(track, frame_number, video_record), anchor_box)
                for track in video_record["tracks"]
            ]
            if max(ious, default=0) <= 0.5:
                return None
            matched_indices[track_index] = ious.index(max(ious))
        if len(set(matched_indices.values())) < len(matched_indices):
            return None
        return [[matched_indices[index] for index in group] for group in self.subjects]


def read_selections() -> dict[str, SubjectSelection]:
    """Return the selections in `choices.yaml`, with their anchors, keyed by video name."""
    videos_by_split, anchors = (
        read_yaml(Path(__file__).with_name(name)) for name in ("choices.yaml", "anchors.yaml")
    )
    return {
        name: SubjectSelection(
            split,
            [group if isinstance(group, list) else [group] for group in subjects],
            anchors[name],
        )
        for split, videos in videos_by_split.items()
        for name, subjects in videos.items()
    }


def _compute_track_box(track: Record, frame_number: int, video_record: Record) -> XYXY:
    rle = track["rle"].get(str(frame_number))
    return compute_mask_box(decode_mask(rle, video_record)) if rle else [0, 0, 0, 0]
