"""Tracks the subjects through a live stream, on past frames alone: which frames get which look."""

from collections import deque
from collections.abc import Callable, Container, Mapping
from concurrent.futures import Executor, Future
from dataclasses import replace
from functools import partial
from itertools import count
from statistics import fmean
from typing import Self

from uvos_stream.hints import Hint, Points
from uvos_stream.looks.bars import has_bars_around, picture_box
from uvos_stream.looks.live_looks import LiveLooks, Looked
from uvos_stream.looks.look_costs import LookCosts
from uvos_stream.looks.motion import Grey, displacement
from uvos_stream.looks.outline import Outline
from uvos_stream.looks.pick import Picker
from uvos_stream.looks.prediction import Prediction
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.looks.schedule import CUE_RATE
from uvos_stream.looks.view_segmenter import ViewSegmenter, Warp
from uvos_stream.models.file import ModelFile
from uvos_stream.models.runtime import Runtime
from uvos_stream.settings import Settings
from uvos_stream.structures import BoxXYXY, Frame, MaskEstimate, compute_iou, resize_image

DUE_AT = 0.9
"""A look is due after this share of its interval, so that jitter does not put it off a frame."""
MIN_REUSE_S, MAX_REUSE_S = 1.0, 8.0
"""A picture that stays the same is looked at again after the first. While it has no subject either,
the wait doubles up to the second."""
MAX_AGE_S, MAX_GAP_S = 1.5, 0.5
"""Flow takes a mask no further from its look, nor across a longer gap between two frames."""
MIN_LIKENESS = 0.7
"""Masks that flow has changed more are mostly wrong. Frames are dropped rather than get those."""
EXTRA_MARGIN = 0.04
"""A crop is framed on where flow says that the subject is, and widening it costs a look."""
MAX_CHAIN = 16


class LiveTracker:
    """One stream's state. It paces its looks by the frames' times, so frames may be dropped.

    Its subjects' keys never repeat, but for those of hints.
    """

    # The first frame of each shot sets these.
    looked: Looked
    _looks: LiveLooks
    _picture: BoxXYXY
    _latest_frame: RoiFrame
    _exact_frame: RoiFrame
    """The last one that was looked at, or was the same as that."""
    _next_look: list[Callable[[], Looked]]
    """What the background does when this stream's turn comes. Each frame replaces it."""

    def __init__(self, runtime: Runtime, model: ModelFile, settings: Settings) -> None:
        looks = settings.looks.model_copy(update={"margin": settings.looks.margin + EXTRA_MARGIN})
        settings = settings.model_copy(update={"looks": looks})
        self.model, self.settings = model.architecture, settings
        self.segmenter = ViewSegmenter(runtime, self.model, settings)
        self.keys = count(1)
        self.recent: deque[RoiFrame] = deque(maxlen=4)
        self.automatic = True
        """Whether it has subjects that no hint gave."""
        self._latest: Mapping[int, Prediction] = {}
        """The subjects in `_latest_frame`, from a look or propagated."""
        self._chain: list[tuple[float, Grey]] = []
        """Frames from the last wide look on, with their times, for their flow."""
        self._pending: Future[Looked] | None = None
        self._changed_s, self._costs = 0.0, LookCosts()
        self._picker: Picker | None = None

    @classmethod
    def for_hints(cls, runtime: Runtime, model: ModelFile, settings: Settings) -> Self:
        """One that follows hinted subjects alone, and looks at every frame that it is given."""
        looks = settings.looks.model_copy(update={"live_per_second": 1e9})
        tracker = cls(runtime, model, settings.model_copy(update={"looks": looks}))
        tracker.set_automatic(False)
        return tracker

    def step(self, decoded: Frame, background: Executor | None = None) -> MaskEstimate:
        """With a `background` for looks, a frame waits for its own only if that is quick.

        Its masks are otherwise from the last that is done, so they depend on how long looks take.
        """
        whole = RoiFrame(decoded, self.settings.roi)
        first = whole.info.cut or not self.recent or whole.decoded != self.recent[-1].decoded
        if not first:
            waits = not (background and self._can_propagate(whole))
            self._collect(self.recent[-1], wait=waits)
        wide = first or self._is_wide_due(whole, hurried=bool(background))
        if wide:
            first |= self._find_picture(whole, first=first)
        frame = whole.within(self._picture)
        if first:
            self._start_shot(frame)
        else:
            self._looks.part = self._costs.part if background else 1
            background = background if self._pending or self._can_propagate(whole) else None
            self._go_on(frame, background, wide=wide or bool(self.model.side))
            if background and self._likeness() < MIN_LIKENESS:
                self._catch_up(frame)
        since_s = frame.info.time_s - self._chain[-1][0]
        if len(self._chain) < MAX_CHAIN and since_s * CUE_RATE >= DUE_AT:
            self._chain.append((frame.info.time_s, frame.grey))
        self.recent.append(frame)
        return self.estimate()

    def estimate(
        self, removed: Container[int] = (), labels: Mapping[int, str | None] | None = None
    ) -> MaskEstimate:
        """Of the last frame. Subjects that are removed are still followed."""
        standing = self.looked.standing
        given_labels = {key: label for key, label in (labels or {}).items() if label}
        standing = replace(standing, labels={**standing.labels, **given_labels})
        shown = {key: one for key, one in self._latest.items() if key not in removed}
        return standing.estimate(self.recent[-1], shown)

    def outlines(self) -> dict[int, Outline]:
        """The last frame's subjects."""
        return {key: Outline.of(self.recent[-1], one) for key, one in self._latest.items()}

    def pick(self, hint: Hint, key: int, others: Points = ()) -> Outline | None:
        """What a hint means in the last frame. It may correct the subject that has this key."""
        frame, current = self._look_at_last(), self.outlines().get(key)
        if not self._picker or self._picker.frame is not frame:
            things = self._looks.linker.things()
            self._picker = Picker(self.segmenter.runtime.get_sam_predictor, frame, things)
        mask = self._picker.pick(hint, current.mask(frame) if current else None, others)
        return Outline.of_mask(frame, mask)

    def adopt(self, key: int, outline: Outline | None) -> None:
        """From the last frame on, this is the subject that has the key, if any is."""
        self._look_at_last()
        self._show(self._looks.adopt(key, outline))

    def set_automatic(self, automatic: bool) -> None:
        """It shows in the last frame too."""
        changed, self.automatic = automatic != self.automatic, automatic
        if changed and self.recent:
            self._collect(self.recent[-1], wait=True)
            self._looks.automatic = automatic
            frame = self._look_at_last()
            if automatic:
                self._show(self._looks.follow_subjects(self._neighbours(frame), {}))
            else:  # The hinted ones keep the masks that they were given.
                self._show(self._looks.keep_subjects())

    @property
    def _knows_camera(self) -> bool:
        """Whether it is fixed, on which the choice of subjects depends."""
        return len(self._looks.shifts) >= 2

    def _is_wide_due(self, frame: RoiFrame, *, hurried: bool) -> bool:
        per_second = self.settings.looks.wide_per_second
        if hurried and self._latest and self._knows_camera:
            per_second = min(per_second, self._costs.wide_rate(_since(self.recent[-1], frame)))
        return _is_due(self.looked.wide_frame, frame, per_second)

    def _start_shot(self, frame: RoiFrame) -> None:
        if self._pending:
            self._pending.cancel()
        self.recent.clear()
        self._pending, self._chain, self._next_look = None, [], []
        self._changed_s = frame.info.time_s
        self._looks = LiveLooks(self.segmenter, self.keys, automatic=self.automatic)
        self._show(self._look(frame, {}, wide=True)())

    def _go_on(self, frame: RoiFrame, background: Executor | None, *, wide: bool) -> None:
        looked, looks = self.looked, self.settings.looks
        same = looks.skip_unchanged and frame.is_unchanged_from(looked.frame)
        due = wide or _is_due(looked.frame, frame, looks.live_per_second)
        self._changed_s = self._changed_s if same else frame.info.time_s
        still_s = 0 if looked.subjects else looked.wide_frame.info.time_s - self._changed_s
        if same and _since(looked.wide_frame, frame) < min(max(still_s, MIN_REUSE_S), MAX_REUSE_S):
            due = wide and not self._knows_camera
        waits = not background or (not self._pending and self._costs.is_quick(wide=wide))
        if background and waits:
            due &= self._costs.has_caught_up(_since(looked.frame, frame))
        warps = self._warps(frame) if due or not same else {}
        if due:
            look = self._look(frame, warps, wide=wide)
            if waits or background is None:
                self._show(look())
                return
            (slot := self._next_look)[:] = [look]
            self._pending = self._pending or background.submit(lambda: slot[0]())
        if same:
            self._latest, self._exact_frame = looked.subjects, frame
        else:
            self._latest = {key: self._propagated(one) for key, one in warps.items()}
        self._latest_frame = frame

    def _propagated(self, warp: Warp) -> Prediction:
        one = self.segmenter.propagate(warp)
        return replace(one, quality=one.quality * _kept(warp.looks[0], one) ** 0.25)

    def _likeness(self) -> float:
        """How much of their shape the subjects have kept since their look, the larger more so."""
        if not self._latest or self._latest is self.looked.subjects:
            return 1
        pairs = [(self.looked.subjects[key], one) for key, one in self._latest.items()]
        return fmean([_kept(*pair) for pair in pairs], [look.box.area for look, _ in pairs])

    def _catch_up(self, frame: RoiFrame) -> None:
        """Give the frame a look of its own, after the one that is under way."""
        self._collect(frame, wait=True)
        if self.looked.frame is not frame:
            self._show(self._look(frame, self._warps(frame), wide=False)())

    def _can_propagate(self, frame: RoiFrame) -> bool:
        fresh = _since(self._exact_frame, frame) < MAX_AGE_S
        near = _since(self.recent[-1], frame) < MAX_GAP_S
        return fresh and near and not self.model.side

    def _collect(self, last: RoiFrame, *, wait: bool) -> None:
        """Take up the look that is in the background, and move its boxes on to the `last` frame."""
        pending = self._pending
        if not pending or not (wait or pending.done()):
            return
        self._pending = None
        if pending.cancel():
            return
        self._show(looked := pending.result())
        if looked.subjects and looked.frame is not last:
            times = looked.frame.info.time_s, last.info.time_s
            between = [grey for time_s, grey in self._chain if times[0] < time_s < times[1]]
            gone = displacement([looked.frame.grey, *between, last.grey])
            self._latest_frame = last
            self._latest = {
                key: replace(one, box=one.box_after(gone, last.bounds))
                for key, one in looked.subjects.items()
            }

    def _show(self, looked: Looked) -> None:
        self.looked, self._latest = looked, looked.subjects
        self._latest_frame = self._exact_frame = frame = looked.frame
        if looked.wide_frame is frame:
            later = [one for one in self._chain if one[0] > frame.info.time_s]
            self._chain = [(frame.info.time_s, frame.grey), *later]

    def _look_at_last(self) -> RoiFrame:
        self._collect(frame := self.recent[-1], wait=True)
        if self.looked.wide_frame is not frame:
            self._show(self._look(frame, self._warps(frame), wide=True)())
        return frame

    def _look(
        self, frame: RoiFrame, warps: Mapping[int, Warp], *, wide: bool
    ) -> Callable[[], Looked]:
        """To be run on any thread."""
        given, chain = (frame, self._neighbours(frame), warps), [grey for _, grey in self._chain]
        if wide:
            look = partial(self._looks.wide_look, *given, [*chain, frame.grey])
        else:
            look = partial(self._looks.close_look, *given)
        return partial(self._costs.timed, look, wide=wide)

    def _find_picture(self, frame: RoiFrame, *, first: bool) -> bool:
        """Whether the picture is another. Bars that appear count only while no subject is in it."""
        box = picture_box([frame.pixels])
        appeared = not (first or self._latest) and box.area < 0.9 * self._picture.area
        if changed := first or appeared or not has_bars_around(frame.pixels, self._picture):
            changed, self._picture = first or box != self._picture, box
        return changed

    def _warps(self, frame: RoiFrame) -> dict[int, Warp]:
        """Each box goes on from the last frame's, so that flow has only a small step to find."""
        if not self._latest:
            return {}
        gone = displacement([self._latest_frame.grey, frame.grey])
        return {
            key: self.segmenter.warp(
                frame, one.box_after(gone, frame.bounds), [self.looked.subjects[key]], 0
            )
            for key, one in self._latest.items()
        }

    def _neighbours(self, frame: RoiFrame) -> list[RoiFrame]:
        earlier = [other for other in self.recent if other is not frame]
        return sorted(earlier, key=lambda other: abs(_since(other, frame) - 1 / CUE_RATE))[:1]


def _kept(look: Prediction, later: Prediction) -> float:
    """The IoU of a look's mask with what flow has made of it, each in its own box."""
    height, width = later.logits.shape
    return compute_iou(resize_image(look.logits, (width, height)) > 0, later.logits > 0)


def _is_due(last: RoiFrame, now: RoiFrame, per_second: float) -> bool:
    return _since(last, now) * per_second >= DUE_AT


def _since(earlier: RoiFrame, now: RoiFrame) -> float:
    return now.info.time_s - earlier.info.time_s
