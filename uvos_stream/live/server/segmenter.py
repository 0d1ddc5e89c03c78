"""The per-replica segmenter, which holds one tracker for each of its streams."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from uvos_stream.errors import InputError
from uvos_stream.live.request import FrameRequest, FrameResponse, LiveFrame
from uvos_stream.live.stream_tracker import StreamTracker
from uvos_stream.models.file import ModelFile
from uvos_stream.models.load import load_runtime
from uvos_stream.settings import Settings
from uvos_stream.video.image import DecodedImage

INFERENCE_THREAD_COUNT = 2
"""A stream's inference passes are sequential, so only intra-op threads can reduce its latency."""
BACKGROUND_NICENESS = 6


class StreamSegmenter:
    """The trackers of one replica, which share only the model weights.

    `process_frame` can be called concurrently for different streams.
    """

    def __init__(self, model: ModelFile, settings: Settings, slot_count: int = 1) -> None:
        self._model = model
        self._settings = settings
        self._background_executor = ThreadPoolExecutor(
            slot_count, "inference", _lower_thread_priority
        )
        thread_count = min(INFERENCE_THREAD_COUNT, cv2.getNumberOfCPUs())
        # Load on the executor, because the runtime's threads inherit their creator's priority.
        self._runtime = self._background_executor.submit(
            load_runtime, model, settings, thread_count
        ).result()
        self._trackers: dict[str, StreamTracker] = {}
        self._new_tracker_ids: set[str] = set()
        # Warm up: the first pass is slow, and a broken model should fail before a client connects.
        noise = np.random.default_rng(0).integers(256, size=(120, 160, 3), dtype=np.uint8)
        self.process_frame("", FrameRequest("", LiveFrame(0, 0, 0, DecodedImage(noise, 120, 160))))
        self._trackers.clear()

    def __len__(self) -> int:
        """Return the number of trackers, which is one per stream."""
        return len(self._trackers)

    def process_frame(self, tracker_id: str, request: FrameRequest) -> FrameResponse:
        """Return the response to `request` from the tracker `tracker_id`, creating it if needed.

        A corrupt frame raises `InputError` and leaves the tracker unchanged.
        """
        if tracker_id not in self._trackers:
            self._new_tracker_ids.add(tracker_id)
            self._trackers[tracker_id] = StreamTracker(
                self._runtime, self._model, self._settings, self._background_executor
            )
        try:
            return self._trackers[tracker_id].process_frame(request)
        except InputError:
            raise
        except Exception:
            self._trackers.pop(tracker_id, None)  # Its state may be partially updated.
            raise

    def retain_trackers(self, tracker_ids: set[str]) -> None:
        """Delete the trackers that are not in `tracker_ids`.

        Trackers created since the previous call are retained, because `tracker_ids` may be older.
        """
        new_tracker_ids, self._new_tracker_ids = self._new_tracker_ids, set()
        for tracker_id in set(self._trackers) - tracker_ids - new_tracker_ids:
            self._trackers.pop(tracker_id, None)


def _lower_thread_priority() -> None:
    """Lower the calling thread's priority, so that foreground frames preempt background inference.

    This has no effect outside Linux, the only platform where niceness is per thread.
    """
    if sys.platform == "linux":
        os.nice(BACKGROUND_NICENESS)
