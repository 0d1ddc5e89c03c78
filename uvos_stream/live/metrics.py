"""Prometheus metrics of the live server."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram


class LiveMetrics:
    """The metrics of one server. No label holds a stream name, so label cardinality is fixed."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.streams = Gauge("uvos_streams", "Open streams.", registry=registry)
        self.replicas = Gauge("uvos_replicas", "Responsive model replicas.", registry=registry)
        self.cameras = Gauge("uvos_cameras", "Pulled cameras.", ["state"], registry=registry)
        self.frames = Counter("uvos_frames", "Frames by outcome.", ["outcome"], registry=registry)
        self.truncated_rows = Counter(
            "uvos_rows_left_out",
            "Rows that omit subjects because of the subjects.most limit.",
            registry=registry,
        )
        self.delay = Histogram(
            "uvos_delay_seconds",
            "Latency from a frame's arrival to its row.",
            buckets=(0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.5, 1, 2.5, 10),
            registry=registry,
        )
        self.recorded_rows = Counter(
            "uvos_rows_recorded", "Rows written to the table.", registry=registry
        )
        self.record_failures = Counter(
            "uvos_record_failures", "Failed attempts to write rows.", registry=registry
        )
        for outcome in ("served", "dropped", "error"):
            self.frames.labels(outcome)
