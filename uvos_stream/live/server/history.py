"""Per-stream history, used for hints on recent frames and for migration between replicas."""

from collections import deque

import numpy as np

from uvos_stream.errors import UsageError
from uvos_stream.hints import Hint
from uvos_stream.live.request import (
    FrameRequest,
    FrameResponse,
    HintRequest,
    LiveFrame,
    TrackerSnapshot,
)
from uvos_stream.masks.id_assignment import IdAssigner
from uvos_stream.masks.row import MaskRow

# A hint can reference a frame only while it is within all three of these limits.
MAX_RECENT_AGE_S = 5
MAX_RECENT_FRAMES = 300
MAX_RECENT_BYTES = 32 * 2**20

MAX_REPLAY_FRAMES = 8
"""The maximum number of frames replayed to track a hint from its frame to the current frame."""
MAX_PENDING_HINTS = 32
MAX_HINTED_SUBJECTS = 200
MAX_RETAINED_IDS = 4096
"""The bound on the id map, because a static camera can run for weeks without a cut.

It is far above the number of subjects that a tracker tracks at once.
"""


class StreamHistory:
    """The recent frames, pending hints, tracker snapshot and subject ids of one stream.

    Ids are assigned here, not in the tracker, because a stream can migrate to a new tracker.
    """

    def __init__(self, video: str, roi: tuple[float, ...] | None) -> None:
        self._video = video
        self._roi = roi
        self._id_assigner = IdAssigner()
        self._snapshot = TrackerSnapshot()
        self._tracker_id = ""
        self._recent_frames: deque[tuple[LiveFrame, int]] = deque()
        self._frame_sizes: dict[int, tuple[int, int]] = {}
        self._resume_frames: dict[int, LiveFrame] = {}
        """The last frame that received a row, and the frames that `_snapshot` references."""
        self._pending_hints: list[Hint] = []

    def add_frame(self, frame: LiveFrame, byte_count: int) -> None:
        """Store a client's `frame` of `byte_count` bytes, and evict frames beyond the limits.

        A hint can reference a stored frame even if that frame is dropped.
        """
        recent_frames = self._recent_frames
        recent_frames.append((frame, byte_count))
        while len(recent_frames) > 1 and (
            len(recent_frames) > MAX_RECENT_FRAMES
            or frame.model_time_s - recent_frames[0][0].model_time_s > MAX_RECENT_AGE_S
            or sum(frame_bytes for _, frame_bytes in recent_frames) > MAX_RECENT_BYTES
        ):
            self._frame_sizes.pop(recent_frames.popleft()[0].frame, None)

    def add_hint(self, hint: Hint, next_frame_number: int) -> None:
        """Queue `hint` for the next row, or raise `UsageError` if it is invalid.

        `hint.frame` must be a recent frame or `next_frame_number`, and defaults to the last frame.
        """
        recent_numbers = [frame.frame for frame, _ in self._recent_frames]
        frame_number = (
            max(recent_numbers, default=next_frame_number) if hint.frame is None else hint.frame
        )
        if frame_number != next_frame_number and frame_number not in recent_numbers:
            available_range = (
                f"frames {recent_numbers[0]} to {recent_numbers[-1]} are available"
                if recent_numbers
                else "no frames are available"
            )
            raise UsageError(
                f"The hint references frame {frame_number}, which is not recent: {available_range}."
            )
        if frame_number in self._frame_sizes and (
            frame_error := hint.find_frame_error(*self._frame_sizes[frame_number], self._roi)
        ):
            raise UsageError(f"The hint is invalid: {frame_error}.")
        if len(self._pending_hints) >= MAX_PENDING_HINTS:
            raise UsageError(
                f"{MAX_PENDING_HINTS} hints are pending. Send a frame before sending more hints."
            )
        if hint.has_selection and hint.id not in self._snapshot.hints:
            if len(self._snapshot.hints) >= MAX_HINTED_SUBJECTS:
                raise UsageError(
                    f"The stream has reached its limit of {MAX_HINTED_SUBJECTS} hinted subjects."
                )
            if hint.id is None:
                hint = hint.model_copy(update={"id": self._id_assigner.find_unused_id()})
                self._id_assigner.reserve_id(hint.id or 0)
        self._pending_hints.append(hint.model_copy(update={"frame": frame_number}))

    def build_request(
        self, frame: LiveFrame, tracker_id: str, is_real_time: bool = False
    ) -> FrameRequest:
        """Return the request for `frame`, with the resume state if `tracker_id` has changed."""
        due_hints = [hint for hint in self._pending_hints if (hint.frame or 0) <= frame.frame]
        hint_requests = tuple(
            HintRequest(
                hint, self._id_assigner.find_key(hint.id), self._sample_replay_frames(hint, frame)
            )
            for hint in due_hints
        )
        has_migrated = self._resume_frames and tracker_id != self._tracker_id
        resume_state = (
            (self._snapshot, tuple(self._resume_frames.values())) if has_migrated else None
        )
        return FrameRequest(self._video, frame, hint_requests, resume_state, is_real_time)

    def discard_tracker(self, request: FrameRequest) -> None:
        """Discard the tracker that failed on `request`.

        The request's hints or resume state may have caused the failure, so neither is retried.
        """
        if request.resume_state:
            self._resume_frames = {}
        self._tracker_id = ""
        self._remove_sent_hints(request)

    def apply_response(
        self, request: FrameRequest, response: FrameResponse, tracker_id: str
    ) -> MaskRow:
        """Store the snapshot in `response`, and return its row with track keys mapped to ids."""
        frame = request.frame
        row = response.row
        self._snapshot = response.snapshot
        self._tracker_id = tracker_id
        referenced_numbers = {observation.frame for observation in self._snapshot.subjects.values()}
        self._resume_frames = {
            frame_number: resume_frame
            for frame_number, resume_frame in self._resume_frames.items()
            if frame_number in referenced_numbers
        }
        self._resume_frames[frame.frame] = frame
        while row.cut and self._recent_frames and self._recent_frames[0][0].frame < frame.frame:
            self._frame_sizes.pop(self._recent_frames.popleft()[0].frame, None)
        if any(recent_frame.frame == frame.frame for recent_frame, _ in self._recent_frames):
            self._frame_sizes[frame.frame] = row.width, row.height
        self._remove_sent_hints(request)
        for subject_id in self._snapshot.hints:
            self._id_assigner.reserve_id(subject_id)
        self._id_assigner.retain_recent_keys(MAX_RETAINED_IDS)
        return self._id_assigner.assign_ids(row)

    def _remove_sent_hints(self, request: FrameRequest) -> None:
        sent_object_ids = {id(hint_request.hint) for hint_request in request.hints}
        self._pending_hints = [
            hint for hint in self._pending_hints if id(hint) not in sent_object_ids
        ]

    def _sample_replay_frames(self, hint: Hint, current_frame: LiveFrame) -> tuple[LiveFrame, ...]:
        """Return evenly spaced frames from `hint.frame` up to, but excluding, `current_frame`."""
        candidates = [
            frame
            for frame, _ in self._recent_frames
            if (hint.frame or 0) <= frame.frame < current_frame.frame
        ]
        indices = np.linspace(
            0, len(candidates), min(-(-len(candidates) // 3), MAX_REPLAY_FRAMES), endpoint=False
        )
        return tuple(candidates[int(index)] for index in indices) if hint.has_selection else ()
