"""Geometry and data types that are passed between stages. This package imports no stage."""

from uvos_stream.structures.box import BoxXYXY, group_boxes
from uvos_stream.structures.estimate import CropLogits, MaskEstimate, SubjectLogits
from uvos_stream.structures.frame import Frame, FrameInfo
from uvos_stream.structures.image import (
    MAX_PIXELS,
    FloatArray,
    IdMap,
    Mask,
    Pixels,
    Size,
    compute_iou,
    compute_overlap_ratio,
    dilate_mask,
    resize_image,
)
from uvos_stream.structures.view import (
    EncodedView,
    MaskPrediction,
    PatchPredictions,
    ReferenceView,
    View,
    WarpedMasks,
)
