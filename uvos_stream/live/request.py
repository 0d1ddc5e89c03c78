"""Request and response types between a stream and its tracker, which may be in another process."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from uvos_stream.hints import Hint
from uvos_stream.looks.outline import Outline
from uvos_stream.masks.row import MaskRow
from uvos_stream.video.image import DecodedImage


@dataclass(frozen=True, slots=True)
class LiveFrame:
    frame: int
    time_s: float
    model_time_s: float
    """The timestamp that the tracker uses to schedule inference passes."""
    image: bytes | DecodedImage
    """The frame's content. JPEG or PNG bytes stay encoded until they reach the tracker."""


@dataclass(frozen=True, slots=True)
class HintRequest:
    hint: Hint
    track_key: int | None = None
    """The track key of the automatic subject whose id is `hint.id`."""
    replay_frames: tuple[LiveFrame, ...] = ()
    """The hinted frame and a sample of later frames. Empty if the hinted frame is the latest."""


@dataclass(frozen=True, slots=True)
class LastObservation:
    frame: int
    model_time_s: float
    mask: Outline


@dataclass(frozen=True, slots=True)
class TrackerSnapshot:
    """The state from which a new tracker resumes a stream, given the frames that it references."""

    subjects: Mapping[int, LastObservation] = field(default_factory=dict)
    """The last observation of each subject, by track key."""
    hints: Mapping[int, Hint] = field(default_factory=dict)
    """The merged hints of each subject, by subject id."""
    is_automatic: bool = True
    hints_keep_automatic: bool = False
    """Whether hints add to the automatic subjects. By default, true only with text prompts."""
    next_key: int = 1


@dataclass(frozen=True, slots=True)
class FrameRequest:
    video: str
    frame: LiveFrame
    hints: tuple[HintRequest, ...] = ()
    resume_state: tuple[TrackerSnapshot, tuple[LiveFrame, ...]] | None = None
    """The snapshot and its referenced frames, set when the stream migrates to a new tracker."""
    is_real_time: bool = False
    """Whether the client sends frames without waiting for replies."""


@dataclass(frozen=True, slots=True)
class FrameResponse:
    row: MaskRow
    """The frame's row, in which each `subject.id` is still a track key."""
    snapshot: TrackerSnapshot = field(default_factory=TrackerSnapshot)
    hint_errors: tuple[tuple[Hint, str], ...] = ()
    """Each rejected hint with its error message."""
    is_truncated: bool = False
    """Whether the frame has more subjects than `subjects.most`."""
