"""Takes looks and propagates their masks. The batch and live trackers only decide when."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from uvos_stream.looks.close_looks import CloseLooks, Crop, Request
from uvos_stream.looks.linker import Linker
from uvos_stream.looks.motion import Cue, motion_cue
from uvos_stream.looks.one_subject import OneSubjectLinker, close_look
from uvos_stream.looks.outline import Outline
from uvos_stream.looks.prediction import Prediction
from uvos_stream.looks.propagation import warp_masks
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.looks.view import PATCH, take_view, view_size
from uvos_stream.models.architecture import Architecture
from uvos_stream.models.runtime import Runtime
from uvos_stream.settings import Settings
from uvos_stream.structures import BoxXYXY, EncodedView, WarpedMasks, resize_image

Context = Callable[[], tuple[Cue, Sequence[EncodedView]]]
"""A frame's motion cue and window, which only a model without things needs for a close look."""
PATCH_STEP = 50
WARPED_SHARE = 0.5
"""Of a look's pixels. It halves the cost of propagating, and the CRF restores the edge."""


@dataclass(frozen=True)
class Warp:
    """One or two looks at a subject, warped onto `box` of another frame."""

    box: BoxXYXY
    masks: WarpedMasks
    looks: Sequence[Prediction]

    def request(self) -> Request | None:
        """For a close look there."""
        first, last = self.masks.logits.clip(-6, 6)
        blend = first + self.masks.fraction * (last - first)
        if blend.max() <= 0:  # The two do not meet.
            blend = first if self.masks.fraction < 0.5 else last
        prior = Prediction(self.box, self.masks.pixels, blend, 0)
        if not prior.extent:
            return None
        first_box, last_box = (look.extent or look.box for look in (self.looks[0], self.looks[-1]))
        between = first_box.interpolate_edges(last_box, float(self.masks.fraction))
        extent = prior.extent.compute_union(between) if len(self.looks) > 1 else prior.extent
        return Request.following(extent, prior, self.looks)


class ViewSegmenter:
    def __init__(self, runtime: Runtime, model: Architecture, settings: Settings) -> None:
        self.runtime, self.model, self.settings = runtime, model, settings
        self._close = CloseLooks(runtime, settings.looks)

    def linker(self, keys: Iterator[int]) -> Linker | OneSubjectLinker:
        """For one shot. Its tracks take their keys from `keys`."""
        if self.model.things:
            return Linker(self.runtime, self.settings.subjects, keys)
        return OneSubjectLinker(self.settings.subjects, keys)

    def cue(self, frame: RoiFrame, neighbours: Sequence[RoiFrame]) -> Cue:
        return motion_cue(frame.grey, [other.grey for other in neighbours if self.model.motion])

    def encode_wide(
        self, frame: RoiFrame, neighbours: Sequence[RoiFrame]
    ) -> tuple[EncodedView, Cue]:
        key, side = tuple(other.info.position for other in neighbours), self.model.side
        if key not in frame.encoded:
            patches, cue = self.settings.looks.wide_patches, self.cue(frame, neighbours)
            size = (side, side) if side else view_size(frame.bounds, patches)
            view = take_view(frame.pixels, cue, frame.bounds, size)
            frame.encoded[key] = self.runtime.encode_view(view), cue
        return frame.encoded[key]

    def crops(
        self,
        frame: RoiFrame,
        extents: Mapping[int, BoxXYXY],
        wide: EncodedView | None,
        part: float = 1,
    ) -> list[Crop]:
        """The costly half of `close_looks`, which may be done ahead."""
        return self._close.crops(frame, extents, wide, part) if self.model.things else []

    def close_looks(
        self,
        frame: RoiFrame,
        requests: Mapping[int, Request],
        wide: EncodedView | None,
        context: Context,
        crops: Sequence[Crop] = (),
    ) -> dict[int, Prediction]:
        """Those of the subjects that are found. `wide` is the frame's wide look, if it had one."""
        if self.model.things:
            extents = {key: request.extent for key, request in requests.items()}
            crops = crops or self.crops(frame, extents, wide)
            return self._close.take(frame, crops, requests, wide)
        if self.model.side:
            return {key: request.prior for key, request in requests.items()}
        return {
            key: look
            for key, request in requests.items()
            if (look := close_look(self.runtime, self.settings, frame, request.extent, *context()))
        }

    def given(self, frame: RoiFrame, outline: Outline) -> Prediction:
        return self._close.given(frame, outline) if self.model.things else outline.prediction(frame)

    def warp(
        self, frame: RoiFrame, box: BoxXYXY, looks: Sequence[Prediction], fraction: float
    ) -> Warp:
        """Warp one or two looks onto `box` of a frame, at a share of the size that they had."""
        patches = WARPED_SHARE * max(look.logits.size for look in looks) / PATCH**2
        size = view_size(box, PATCH_STEP * max(round(patches / PATCH_STEP), 1))
        pairs = [(look.pixels, look.logits) for look in looks]
        return Warp(
            box,
            warp_masks(resize_image(box.crop_image(frame.pixels), size), pairs, fraction),
            looks,
        )

    def propagate(self, warp: Warp) -> Prediction:
        first, last = warp.looks[0], warp.looks[-1]
        quality = first.quality + float(warp.masks.fraction) * (last.quality - first.quality)
        return replace(
            first,
            box=warp.box,
            pixels=warp.masks.pixels,
            logits=self.runtime.propagate_mask(warp.masks),
            quality=quality * warp.masks.agreement**0.25,
        )
