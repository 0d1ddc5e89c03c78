"""`MaskRow` and its Arrow schema: the output of the CRF stage and the input of every export."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from uvos_stream.structures.rle import compute_rle_box, decode_rle, encode_run_lengths, merge_rles

_BOX_TYPE = pa.struct([(name, pa.int32()) for name in "xywh"])
SUBJECT_TYPE = pa.struct(
    [
        ("id", pa.int32()),
        ("rle", pa.string()),
        ("area", pa.int64()),
        ("bbox", _BOX_TYPE),
        ("score", pa.float32()),
        ("label", pa.string()),
    ]
)
ROW_SCHEMA = pa.schema(
    [
        ("video", pa.string()),
        ("frame", pa.int64()),
        ("pts", pa.int64()),
        ("time_s", pa.float64()),
        ("height", pa.int32()),
        ("width", pa.int32()),
        ("rle", pa.string()),
        ("area", pa.int64()),
        ("bbox", _BOX_TYPE),
        ("score", pa.float32()),
        ("presence", pa.float32()),
        ("cut", pa.bool_()),
        ("subjects", pa.list_(SUBJECT_TYPE)),
    ]
)


@dataclass(frozen=True, slots=True)
class BoxXYWH:
    """The bounding box of a mask in pixels: its top-left corner (`x`, `y`), width and height."""

    x: int
    y: int
    w: int
    h: int


@dataclass(frozen=True, slots=True)
class Subject:
    """One subject in one frame. Its mask is non-empty, and disjoint from other subjects' masks.

    Attributes:
        id: The subject's id in its video, from 1 in order of first appearance. An id does not
            continue across a cut and is never reused.
        rle: The mask as a compressed COCO RLE `counts` string.
        area: The number of pixels in the mask.
        bbox: The bounding box of the mask, with the fields `x`, `y`, `w` and `h`.
        score: The model's estimate of the IoU between the mask and the ground truth.
        label: The text prompt that the subject matched, the label of its hint, or None.
        height: The height of the frame in pixels. The table stores it once, in the row.
        width: The width of the frame in pixels. The table stores it once, in the row.

    Example:
        >>> from uvos_stream import MaskTable
        >>> subject = next(MaskTable("masks").rows("clip.mp4")).subjects[0]
        >>> subject.id, subject.label, subject.area <= subject.bbox.w * subject.bbox.h
        (1, None, True)
    """

    id: int
    rle: str
    area: int
    bbox: BoxXYWH
    score: float
    label: str | None
    height: int
    width: int

    def mask(self) -> NDArray[np.bool_]:
        """Decode the subject's mask from `rle`.

        Returns:
            A bool array of shape (height, width) that is True on the subject.

        Example:
            >>> from uvos_stream import MaskTable
            >>> subject = next(MaskTable("masks").rows("clip.mp4")).subjects[0]
            >>> mask = subject.mask()
            >>> mask.shape, int(mask.sum()) == subject.area
            ((720, 1280), True)
        """
        return decode_rle(self.rle, self.height, self.width)


@dataclass(frozen=True, slots=True)
class MaskRow:
    """The segmentation of one frame. The attributes are the columns of the mask table.

    Attributes:
        video: The input's absolute path or URI, or its path relative to `--root`.
        frame: The zero-based frame index in display order, which frame sampling does not change.
        pts: The presentation timestamp in the stream's time base.
        time_s: The time in seconds since the first frame of the video.
        height: The full height of the upright frame and of its mask, in pixels.
        width: The full width of the upright frame and of its mask, in pixels.
        rle: The union of all subjects' masks, as a compressed COCO RLE `counts` string.
        area: The number of pixels in the union.
        bbox: The bounding box of the union, or None if the frame has no subject.
        score: The area-weighted mean of the subjects' scores, reduced if an instance was nearly
            selected and has no mask. None if the frame has no subject.
        presence: The probability that the frame has at least one subject.
        cut: Whether this is the first row of a shot.
        subjects: The subjects in the frame, sorted by `id`.

    Example:
        >>> from uvos_stream import MaskTable
        >>> row = next(MaskTable("masks").rows("clip.mp4"))
        >>> row.frame, row.time_s, row.height, row.width, row.cut
        (0, 0.0, 720, 1280, True)
        >>> row.area == sum(subject.area for subject in row.subjects)
        True
    """

    video: str
    frame: int
    pts: int
    time_s: float
    height: int
    width: int
    rle: str
    area: int
    bbox: BoxXYWH | None
    score: float | None
    presence: float
    cut: bool
    subjects: tuple[Subject, ...]

    def mask(self) -> NDArray[np.bool_]:
        """Decode the union of all subjects' masks from `rle`.

        Returns:
            A bool array of shape (height, width), which is all False if there is no subject.

        Example:
            >>> from uvos_stream import MaskTable
            >>> row = next(MaskTable("masks").rows("clip.mp4"))
            >>> mask = row.mask()
            >>> mask.shape, int(mask.sum()) == row.area
            ((720, 1280), True)
        """
        return decode_rle(self.rle, self.height, self.width)

    @property
    def subject_ids(self) -> list[int]:
        """The ids of `subjects`, in ascending order."""
        return [subject.id for subject in self.subjects]

    def select_subjects(self, subject_ids: Container[int]) -> Self:
        """Filter the row's subjects by id.

        Args:
            subject_ids: The ids to keep. Ids that are not in the row are ignored.

        Returns:
            A row with only those subjects and with `rle`, `area`, `bbox` and `score` recomputed,
            or this row if no subject is removed.

        Example:
            >>> from uvos_stream import MaskTable
            >>> row = next(MaskTable("masks").rows("clip.mp4"))
            >>> row.select_subjects({1}).subject_ids, row.select_subjects(set()).area
            ([1], 0)
        """
        subjects = tuple(subject for subject in self.subjects if subject.id in subject_ids)
        if len(subjects) == len(self.subjects):
            return self
        return replace(
            self, subjects=subjects, **compute_union_fields(subjects, self.height, self.width)
        )

    def id_map(self) -> NDArray[np.int32]:
        """Decode the subjects' masks into a map of ids.

        Returns:
            An int32 array of shape (height, width) with each pixel's subject id, or 0 for the
            background.

        Example:
            >>> from uvos_stream import MaskTable
            >>> row = next(MaskTable("masks").rows("clip.mp4"))
            >>> id_map = row.id_map()
            >>> id_map.shape, bool(((id_map > 0) == row.mask()).all())
            ((720, 1280), True)
        """
        id_map = np.zeros((self.height, self.width), np.int32)
        for subject in self.subjects:
            box = subject.bbox
            box_slice = np.s_[box.y : box.y + box.h, box.x : box.x + box.w]
            id_map[box_slice][subject.mask()[box_slice]] = subject.id
        return id_map

    def to_dict(self) -> dict[str, Any]:
        """Convert the row to plain Python values that Arrow and JSON can serialise.

        Returns:
            A dict with one key per column. `bbox` is a dict or None, and `subjects` is a list of
            dicts.

        Example:
            >>> from uvos_stream import MaskTable
            >>> row_dict = next(MaskTable("masks").rows("clip.mp4")).to_dict()
            >>> row_dict["frame"], list(row_dict["subjects"][0])
            (0, ['id', 'rle', 'area', 'bbox', 'score', 'label'])
        """
        row_dict = asdict(self)
        row_dict["subjects"] = [
            {name: subject[name] for name in SUBJECT_TYPE.names} for subject in row_dict["subjects"]
        ]
        return row_dict

    @classmethod
    def from_dict(cls, row: dict[str, Any]) -> Self:
        """Create a row from the result of `to_dict`, or from a row of the Parquet table.

        Args:
            row: The value of each column. Extra keys are ignored. A row of format 1 has no
                `subjects`, so its mask becomes subject 1.

        Returns:
            The equivalent `MaskRow`.

        Raises:
            KeyError: If a column other than `subjects` is missing.

        Example:
            >>> from uvos_stream import MaskRow, MaskTable
            >>> row = next(MaskTable("masks").rows("clip.mp4"))
            >>> MaskRow.from_dict(row.to_dict()) == row
            True
        """
        columns = _parse_fields(row, (name for name in ROW_SCHEMA.names if name != "subjects"))
        subject_dicts = row.get("subjects")
        if subject_dicts is None:
            subject_dicts = [row | {"id": 1, "label": None}] if row["bbox"] else []
        frame_size = {"height": row["height"], "width": row["width"]}
        subjects = (
            Subject(**_parse_fields(subject_dict, SUBJECT_TYPE.names), **frame_size)
            for subject_dict in subject_dicts
        )
        return cls(**columns, subjects=tuple(subjects))


def compute_union_fields(subjects: Sequence[Subject], height: int, width: int) -> dict[str, Any]:
    """Return the `rle`, `area`, `bbox` and `score` of a row that contains `subjects`."""
    if not subjects:
        return {
            "rle": encode_run_lengths([height * width], height, width),
            "area": 0,
            "bbox": None,
            "score": None,
        }
    union_rle = merge_rles([subject.rle for subject in subjects], height, width)
    area = sum(subject.area for subject in subjects)
    return {
        "rle": union_rle,
        "area": area,
        "bbox": BoxXYWH(*compute_rle_box(union_rle, height, width)),
        "score": sum(subject.score * subject.area for subject in subjects) / area,
    }


def _parse_fields(values: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    fields = {name: values[name] for name in names}
    return fields | {"bbox": values["bbox"] and BoxXYWH(**values["bbox"])}
