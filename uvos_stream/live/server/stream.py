"""One live video on the server: frame numbering, dropping under load, and ordered replies."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from uvos_stream.errors import InputError, UsageError
from uvos_stream.hints import Hint
from uvos_stream.live.limits import LimitSettings
from uvos_stream.live.metrics import LiveMetrics
from uvos_stream.live.request import LiveFrame
from uvos_stream.live.server.backlog import Backlog
from uvos_stream.live.server.clock import FrameClock
from uvos_stream.live.server.history import StreamHistory
from uvos_stream.live.server.scheduler import ReplicaLostError, StreamScheduler
from uvos_stream.video.image import DecodedImage

log = logging.getLogger(__name__)

Reply = dict[str, Any]
LazyImage = bytes | Callable[[], Awaitable[DecodedImage]]
"""JPEG or PNG bytes, or a callable that converts a camera frame. Dropped frames skip conversion."""


@dataclass(slots=True)
class _PendingFrame:
    frame_number: int
    arrival_s: float
    wall_time: datetime
    image: LazyImage = b""
    timestamps: tuple[float, float] = (0, 0)
    """The frame's `(time_s, model_time_s)`."""
    reply: Reply | None = None


class Stream:
    """A stream that accepts frames at any rate and calls `send_reply` once per frame, in order."""

    def __init__(
        self,
        name: str,
        scheduler: StreamScheduler,
        metrics: LiveMetrics,
        limits: LimitSettings,
        send_reply: Callable[[Reply], None],
        roi: tuple[float, ...] | None = None,
    ) -> None:
        self.video = f"live://{name}/{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}"
        self._scheduler = scheduler
        self._metrics = metrics
        self._send_reply = send_reply
        self._backlog: Backlog[_PendingFrame] = Backlog(limits.backlog_s)
        self._pending_frames: deque[_PendingFrame] = deque()
        self._clock = FrameClock()
        self._history = StreamHistory(self.video, roi)
        self._next_frame_number = 0
        self._has_explicit_number = False
        self._dropped_frame: _PendingFrame | None = None
        """The most recent frame if it was dropped, and otherwise None."""
        self._last_reply_time = time.monotonic()
        self._has_recent_drop = False
        self._can_skip_inference = limits.spare_looks
        self._is_pipelined = False
        """Whether any frame has arrived before the reply to the previous frame."""
        self._frame_event = asyncio.Event()

    def get_idle_time_s(self) -> float:
        """Return the seconds since the last reply, or 0 if a frame is pending."""
        return 0 if self._pending_frames else time.monotonic() - self._last_reply_time

    def set_next_frame_number(self, frame_number: int) -> None:
        """Assign `frame_number` to the next frame, or raise `InputError` if it is too low.

        A number can be reused only if it belongs to the most recent frame and that was dropped.
        """
        if frame_number < self._next_frame_number and not (
            self._dropped_frame and self._dropped_frame.frame_number == frame_number
        ):
            raise InputError(
                f"`frame` must be {self._next_frame_number} or more, so that no frame has two rows."
            )
        self._next_frame_number = frame_number
        self._has_explicit_number = True

    def submit_frame(self, image: LazyImage, time_s: float | None = None) -> None:
        """Queue `image` as the next frame. `time_s` is its capture time on the sender's clock."""
        idle_s = self.get_idle_time_s()
        dropped_frame = self._dropped_frame
        has_explicit_number = self._has_explicit_number
        self._is_pipelined |= bool(self._pending_frames)
        pending_frame = self._add_pending_frame()
        pending_frame.image = image
        if dropped_frame and dropped_frame.frame_number == pending_frame.frame_number:
            pending_frame.timestamps = dropped_frame.timestamps
        else:
            elapsed_s, model_time_s = self._clock.advance_time(
                pending_frame.arrival_s, idle_s, time_s
            )
            pending_frame.timestamps = (
                time_s if has_explicit_number and time_s is not None else elapsed_s,
                model_time_s,
            )
        if isinstance(image, bytes):
            self._history.add_frame(
                LiveFrame(pending_frame.frame_number, *pending_frame.timestamps, image), len(image)
            )
        self._drop_frames(self._backlog.put_frame(pending_frame, pending_frame.arrival_s))
        self._frame_event.set()

    def submit_hint(self, fields: Mapping[str, Any]) -> None:
        """Queue the hint defined by `fields`, which applies to subsequent rows.

        Only an invalid hint gets a reply, and that reply has no `frame` key.
        """
        try:
            if unsupported_keys := {"mask", "video"} & fields.keys():
                raise UsageError(f"A hint on a stream accepts no `{min(unsupported_keys)}` field.")
            self._history.add_hint(
                Hint.from_fields(fields, "The hint is invalid"), self._next_frame_number
            )
        except UsageError as error:
            subject_id = fields.get("id")
            self._send_reply(
                {"hint": subject_id if isinstance(subject_id, int) else None, "error": str(error)}
            )

    def reject_frame(self, message: str) -> None:
        """Consume the next frame number, and reply to it with the error `message`."""
        self._complete_frame(self._add_pending_frame(), "error", {"error": message})

    async def serve_frames(self) -> None:
        """Process queued frames until cancelled."""
        try:
            while True:
                await self._frame_event.wait()
                await self._serve_next_frame()
                if not self._backlog:
                    self._backlog.mark_drained()
                    self._frame_event.clear()
        finally:
            self._scheduler.remove_stream(self.video)

    async def _serve_next_frame(self) -> None:
        can_migrate = self._has_recent_drop
        self._has_recent_drop = False
        async with self._scheduler.acquire_slot(self.video, can_migrate) as assignment:
            # Pop only after acquiring the slot, so that the frame does not go stale while waiting.
            pending_frame, dropped_frames = self._backlog.pop_frame(time.monotonic())
            self._drop_frames(dropped_frames)
            history = self._history
            tracker_id = assignment.tracker_id
            request = None
            try:
                lazy_image = pending_frame.image
                image = lazy_image if isinstance(lazy_image, bytes) else await lazy_image()
                frame = LiveFrame(pending_frame.frame_number, *pending_frame.timestamps, image)
                is_real_time = self._can_skip_inference and self._is_pipelined
                request = history.build_request(frame, tracker_id, is_real_time)
                response = await self._scheduler.process_frame(assignment, request)
            except InputError as error:
                self._complete_frame(pending_frame, "error", {"error": str(error)})
            except ReplicaLostError:
                # The frame is not retried, because it may have crashed the replica.
                self._drop_frames([pending_frame])
            except Exception:
                log.exception("Frame %d of %s failed.", pending_frame.frame_number, self.video)
                if request:
                    history.discard_tracker(request)
                self._complete_frame(
                    pending_frame, "error", {"error": "The frame failed. See the server's log."}
                )
            else:
                self._metrics.delay.observe(time.monotonic() - pending_frame.arrival_s)
                wall_time = pending_frame.wall_time.isoformat(timespec="microseconds")
                row = history.apply_response(request, response, tracker_id)
                for hint, message in response.hint_errors:
                    self._send_reply({"hint": hint.id, "error": message})
                reply = row.to_dict() | {"wall_time": wall_time}
                if response.is_truncated:
                    reply["left_out"] = True
                    self._metrics.truncated_rows.inc()
                self._complete_frame(pending_frame, "served", reply)

    def _add_pending_frame(self) -> _PendingFrame:
        self._pending_frames.append(
            _PendingFrame(self._next_frame_number, time.monotonic(), datetime.now(UTC))
        )
        self._next_frame_number += 1
        self._has_explicit_number = False
        self._dropped_frame = None
        return self._pending_frames[-1]

    def _drop_frames(self, frames: list[_PendingFrame]) -> None:
        for pending_frame in frames:
            self._has_recent_drop = True
            if pending_frame is self._pending_frames[-1]:
                self._dropped_frame = pending_frame
            self._complete_frame(pending_frame, "dropped", {"dropped": True})

    def _complete_frame(self, pending_frame: _PendingFrame, outcome: str, reply: Reply) -> None:
        """Store `reply` in `pending_frame`, and send all replies that are now ready, in order."""
        pending_frame.image = b""
        pending_frame.reply = {"frame": pending_frame.frame_number} | reply
        self._metrics.frames.labels(outcome).inc()
        self._last_reply_time = time.monotonic()
        while self._pending_frames and (next_reply := self._pending_frames[0].reply):
            self._pending_frames.popleft()
            self._send_reply(next_reply)
