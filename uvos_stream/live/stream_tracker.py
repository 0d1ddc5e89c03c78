"""Conversion of one live video's frames and hints to rows, in a replica or a `Segmenter`."""

import logging
from concurrent.futures import Executor
from dataclasses import replace
from itertools import count

from uvos_stream.crf.postprocess import to_row
from uvos_stream.errors import UsageError
from uvos_stream.hints import Hint
from uvos_stream.live.request import (
    FrameRequest,
    FrameResponse,
    HintRequest,
    LastObservation,
    LiveFrame,
    TrackerSnapshot,
)
from uvos_stream.looks.linker import describe_left_out
from uvos_stream.looks.live_tracker import LiveTracker
from uvos_stream.looks.outline import Outline
from uvos_stream.looks.track import hidden_limit_s
from uvos_stream.masks.row import MaskRow
from uvos_stream.models.file import ModelFile
from uvos_stream.models.load import require_instance_model
from uvos_stream.models.runtime import Runtime
from uvos_stream.settings import Settings
from uvos_stream.structures import Frame, FrameInfo
from uvos_stream.video.cuts import LiveCutDetector
from uvos_stream.video.image import DecodedImage, decode_image

log = logging.getLogger(__name__)


class StreamTracker:
    """The tracking state of one live video.

    In its rows, each `subject.id` is a track key. The first row has `cut` set, unless the tracker
    resumed from a snapshot. `background_executor` runs the inference passes of a real-time stream.
    """

    def __init__(
        self,
        runtime: Runtime,
        model: ModelFile,
        settings: Settings,
        background_executor: Executor | None = None,
    ) -> None:
        self._runtime = runtime
        self._model = model
        self._settings = settings
        self._tracker = LiveTracker(runtime, model, settings)
        self._cut_detector = LiveCutDetector()
        self._positions = count()
        self.snapshot = TrackerSnapshot(hints_keep_automatic=bool(settings.find))
        self._has_warned = False
        self._background_executor = background_executor

    def process_frame(self, request: FrameRequest) -> FrameResponse:
        """Track `request.frame`, apply `request.hints`, and return the row and the new snapshot.

        A corrupt frame raises `InputError` and leaves the state unchanged.
        """
        image = self._decode_frame(request.frame)
        hint_errors = []
        if request.resume_state:
            self._restore_snapshot(*request.resume_state)
        self._video = request.video
        self._time_s = request.frame.time_s
        is_cut = self._cut_detector.detect_cut(image, request.frame.model_time_s)
        self._advance_tracker(
            request.frame,
            image,
            is_cut=is_cut,
            is_real_time=request.is_real_time and not request.hints,
        )
        for hint_request in request.hints:
            try:
                self.apply_hint(hint_request)
            except UsageError as error:
                hint_errors.append((hint_request.hint, str(error)))
        is_truncated = self._tracker.looked.left_out
        if is_truncated and not self._has_warned:
            self._has_warned = True
            log.warning("%s", describe_left_out(request.video, self._settings.subjects))
        return FrameResponse(self.build_row(), self.snapshot, tuple(hint_errors), is_truncated)

    def build_row(self) -> MaskRow:
        """Return the row of the latest frame, with the hints' labels and removals applied."""
        hints = self.snapshot.hints
        removed_keys = {-subject_id for subject_id, hint in hints.items() if hint.remove}
        estimate = self._tracker.estimate(
            removed_keys, {-subject_id: hint.label for subject_id, hint in hints.items()}
        )
        return replace(to_row(estimate, self._video, self._settings.crf), time_s=self._time_s)

    def apply_hint(self, request: HintRequest) -> None:
        """Apply `request.hint` to the latest frame.

        An invalid hint raises `UsageError` and leaves the state unchanged.
        """
        hint = request.hint
        snapshot = self.snapshot
        require_instance_model(self._model, "A hint")
        keep_automatic = snapshot.hints_keep_automatic if hint.automatic is None else hint.automatic
        is_automatic = snapshot.is_automatic if hint.automatic is None else keep_automatic
        hints = dict(snapshot.hints)
        if (subject_id := hint.id) and hint.targets_subject:
            previous_hint = hints.get(subject_id, Hint.model_construct())
            if hint.frame == previous_hint.frame and not previous_hint.remove:
                hint = hint.merge_previous(previous_hint)
            if request.hint.has_selection or request.hint.not_points or hint.id not in hints:
                self._tracker.adopt(-subject_id, self._segment_hint(replace(request, hint=hint)))
            hints[subject_id] = hint.model_copy(update={"label": hint.label or previous_hint.label})
            is_automatic &= keep_automatic or hint.remove or not hint.has_selection
        self._tracker.set_automatic(is_automatic)
        self.snapshot = replace(
            snapshot, hints=hints, is_automatic=is_automatic, hints_keep_automatic=keep_automatic
        )
        self._update_snapshot()

    def _segment_hint(self, request: HintRequest) -> Outline:
        """Return the mask, in the latest frame, of the object that `request.hint` selects.

        If the hint is on an earlier frame, a temporary tracker propagates the mask through
        `request.replay_frames`.
        """
        hint = request.hint
        tracker = self._tracker
        key = -(hint.id or 0)
        later_frames = list[Frame]()
        if request.replay_frames and hint.has_selection:
            tracker = LiveTracker.for_hints(self._runtime, self._model, self._settings)
            replay_frames = [
                _build_frame(live_frame, self._decode_frame(live_frame), position)
                for position, live_frame in enumerate(request.replay_frames)
            ]
            latest_info = replace(self._latest_frame.info, position=len(replay_frames), cut=False)
            hinted_frame, *later_frames = (
                *replay_frames,
                replace(self._latest_frame, info=latest_info),
            )
            tracker.step(hinted_frame)
        info = tracker.recent[-1].info
        if frame_error := hint.find_frame_error(info.width, info.height, self._settings.roi):
            raise UsageError(f"The hint for id {hint.id} is invalid: {frame_error}.")
        mask = tracker.pick(
            hint, key if hint.has_selection or request.track_key is None else request.track_key
        )
        if mask and later_frames:
            tracker.adopt(key, mask)
            for frame in later_frames:
                tracker.step(frame)
            mask = tracker.outlines().get(key)
        if not mask:
            reason = (
                "selects no visible object"
                if hint.has_selection
                else "needs points, a box or a mask"
            )
            raise UsageError(f"The hint for id {hint.id} {reason}.")
        return mask

    def _advance_tracker(
        self,
        live_frame: LiveFrame,
        image: DecodedImage,
        *,
        is_cut: bool,
        is_real_time: bool = False,
    ) -> None:
        self._latest_frame = _build_frame(live_frame, image, next(self._positions), is_cut=is_cut)
        tracker = self._tracker
        previous_keyframe = tracker.looked.wide_frame if tracker.recent else None
        tracker.step(self._latest_frame, self._background_executor if is_real_time else None)
        if is_cut:
            self.snapshot = replace(self.snapshot, subjects={}, hints={})
        if tracker.looked.wide_frame is not previous_keyframe:
            self._update_snapshot()

    def _update_snapshot(self) -> None:
        """Store the current masks in `snapshot`, and evict expired subjects and their hints."""
        info = self._latest_frame.info
        snapshot = self.snapshot
        subjects = {
            key: observation
            for key, observation in snapshot.subjects.items()
            if info.time_s - observation.model_time_s <= hidden_limit_s(key)
            and key in self._tracker.looked.followed
        }
        for key, mask in self._tracker.outlines().items():
            subjects[key] = LastObservation(info.frame, info.time_s, mask)
        hints = {
            subject_id: hint
            for subject_id, hint in snapshot.hints.items()
            if -subject_id in subjects
        }
        next_key = max([snapshot.next_key, *(key + 1 for key in subjects)])
        self.snapshot = replace(snapshot, subjects=subjects, hints=hints, next_key=next_key)

    def _restore_snapshot(self, snapshot: TrackerSnapshot, frames: tuple[LiveFrame, ...]) -> None:
        """Replay `frames`, and start each track of `snapshot` at its last observed frame."""
        self._tracker.keys = count(snapshot.next_key)
        self._tracker.set_automatic(snapshot.is_automatic)
        for index, live_frame in enumerate(frames):
            image = self._decode_frame(live_frame)
            self._cut_detector.detect_cut(image, live_frame.model_time_s)
            self._advance_tracker(live_frame, image, is_cut=not index)
            for key, observation in snapshot.subjects.items():
                if observation.frame == live_frame.frame:
                    self._tracker.adopt(key, observation.mask)
        self.snapshot = snapshot

    def _decode_frame(self, live_frame: LiveFrame) -> DecodedImage:
        if isinstance(live_frame.image, bytes):
            return decode_image(
                live_frame.image, f"Frame {live_frame.frame}", self._settings.decode.side
            )
        return live_frame.image


def _build_frame(
    live_frame: LiveFrame, image: DecodedImage, position: int, *, is_cut: bool = False
) -> Frame:
    info = FrameInfo(
        frame=live_frame.frame,
        position=position,
        pts=round(live_frame.time_s * 1e6),
        time_s=live_frame.model_time_s,
        height=image.height,
        width=image.width,
        cut=is_cut,
        transparent_rle=image.transparent_rle,
    )
    return Frame(info, image.pixels)
