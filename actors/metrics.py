"""A batch job's Ray metrics. Ray exports each name to Prometheus with the prefix `ray_`."""

import math
from collections.abc import Mapping

from ray.util.metrics import Counter, Gauge

from uvos_stream.actors.worker_slots import WorkerSlot
from uvos_stream.job.progress import Progress


class JobMetrics:
    def __init__(self) -> None:
        self.frame_counter = Counter("uvos_frames", "Frames segmented.")
        self.shard_counter = Counter("uvos_shards", "Shards committed.")
        self.video_counter = Counter("uvos_videos", "Inputs closed, by status.", ("status",))
        self.failure_counter = Counter("uvos_failures", "Failed attempts, by kind.", ("kind",))
        self._throughput_gauge = Gauge("uvos_frames_per_second", "Recent frames per second.")
        self._remaining_frames_gauge = Gauge(
            "uvos_frames_left", "Frames remaining in the inputs listed so far."
        )
        self._queue_depth_gauge = Gauge(
            "uvos_queue_depth", "Queued or running work items, by stage.", ("stage",)
        )
        self._actor_gauge = Gauge("uvos_actors", "Actors, by kind.", ("kind",))

    def update_gauges(
        self, progress: Progress, slots: list[WorkerSlot], queue_depths: Mapping[str, int]
    ) -> None:
        """Set every gauge. The depth of the `model` stage is the number of `slots` in use."""
        self._throughput_gauge.set(progress.frames_per_second)
        self._remaining_frames_gauge.set(progress.remaining_frame_count)
        busy_count = sum(slot.idle_start_time == math.inf for slot in slots)
        for stage, depth in {**queue_depths, "model": busy_count}.items():
            self._queue_depth_gauge.set(depth, {"stage": stage})
        model_count = len({id(slot.model) for slot in slots})
        for kind, count in {"decode": len(slots), "model": model_count, "crf": len(slots)}.items():
            self._actor_gauge.set(count, {"kind": kind})
