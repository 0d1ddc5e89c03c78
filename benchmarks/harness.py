"""Shared benchmark utilities: input clips, timers, and a runner that measures `uvos segment`."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import av
import cv2
import numpy as np
import psutil

from tests.clips import read_first_frames, read_sample_frames, write_video
from tests.servers import MinioServer
from uvos_stream.crf.postprocess import to_row
from uvos_stream.job.settings import JobSettings
from uvos_stream.looks.batch_tracker import BatchTracker
from uvos_stream.looks.schedule import LookSchedule
from uvos_stream.looks.seam import Seam
from uvos_stream.models.file import find_model
from uvos_stream.models.load import load_runtime
from uvos_stream.video.index import index_video
from uvos_stream.video.inputs import find_inputs
from uvos_stream.video.reader import VideoReader
from uvos_stream.video.sampling import select_frames

SIZE_480P = (854, 480)
SIZE_1080P = (1920, 1080)
SIZE_4K = (3840, 2160)
RESOLUTIONS = {"480p": SIZE_480P, "1080p": SIZE_1080P, "4K": SIZE_4K}
UVOS_COMMAND = (sys.executable, "-m", "uvos_stream")


def time_call(function, *arguments, **options):
    """Call `function`, and return its wall time in seconds."""
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def time_command(*command):
    """Run `command` in a subprocess, and return its wall time in seconds."""
    return time_call(subprocess.run, command, check=True, capture_output=True)


@dataclass
class JobMeasurement:
    """The timings and peak memory of one run of `uvos segment`."""

    output_directory: Path
    elapsed_s: float = 0
    first_row_s: float = 0
    pss_gb: float = 0
    """The peak memory of all processes, with shared pages counted once."""
    rss_gb: float = 0


class JobHarness:
    """A generator of input videos in `directory`, and a runner of batch jobs on them."""

    def __init__(self, directory, scale=1, preset="balanced", clip_paths=None):
        self.directory = directory
        self.scale = scale
        self.preset = preset
        self.clip_paths = clip_paths

    def scale_count(self, full_count):
        return max(1, round(full_count * self.scale))

    def create_sample_clip(self, frame_count, size=SIZE_480P, start_frame=0):
        """Encode `frame_count` frames of the sample clip unless cached, and return the path."""
        path = self.directory / f"{size[1]}p-{start_frame}-{frame_count}.mp4"
        if not path.exists():
            frames = read_sample_frames(start_frame + frame_count, *SIZE_480P[::-1])[start_frame:]
            write_video(path, (cv2.resize(frame, size) for frame in frames), options={"g": "48"})
        return path

    def resize_clip(self, clip_path, size, frame_count):
        """Encode the first `frame_count` frames of `clip_path` at `size`, and return the path."""
        path = self.directory / f"{size[1]}p-{clip_path.name}"
        frames = read_first_frames(clip_path, frame_count, *size[::-1])
        return write_video(path, frames, options={"g": "48", "crf": "23"})

    def loop_clip(self, clip_path, repeat_count):
        """Concatenate `repeat_count` copies of `clip_path` by remuxing, and return the path."""
        path = clip_path.with_stem(f"{clip_path.stem}x{repeat_count}")
        with av.open(str(path), "w") as writer:
            for repeat_index in range(repeat_count):
                with av.open(str(clip_path)) as reader:
                    stream = reader.streams.video[0]
                    if not repeat_index:
                        writer.add_stream_from_template(stream)
                    offset = repeat_index * stream.duration
                    for packet in (packet for packet in reader.demux(stream) if packet.size):
                        packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                        packet.stream = writer.streams[0]
                        writer.mux(packet)
        return path

    def copy_clips(self, clip_paths, copy_count):
        """Return a new directory with `copy_count` files, copied from `clip_paths` in rotation."""
        directory = Path(tempfile.mkdtemp(dir=self.directory))
        for index in range(copy_count):
            shutil.copy(clip_paths[index % len(clip_paths)], directory / f"{index:05d}.mp4")
        return directory

    @contextmanager
    def serve_bucket(self):
        """Run a local MinIO server with the bucket `footage`, and yield the server."""
        server = MinioServer(Path(tempfile.mkdtemp(dir=self.directory)))
        server.start_process()
        try:
            server.client.create_bucket(Bucket="footage")
            os.environ.update(server.env)
            yield server
        finally:
            server.stop_process()

    def run_job(self, *arguments, core_count=None, measure_memory=False):
        """Run `uvos segment` with `arguments`, and return its `JobMeasurement`."""
        measurement = JobMeasurement(Path(tempfile.mkdtemp(dir=self.directory)))
        command = [
            *UVOS_COMMAND,
            "segment",
            "--preset",
            self.preset,
            "--out",
            measurement.output_directory,
        ]
        taskset = ["taskset", "-c", str(min(os.sched_getaffinity(0)))] if core_count == 1 else []
        with tempfile.TemporaryFile() as log_file:
            start_time = time.monotonic()
            job = psutil.Popen([*taskset, *command, *arguments], stdout=log_file, stderr=log_file)
            while job.poll() is None:
                if not measurement.first_row_s and any(
                    measurement.output_directory.glob("v-*/*.parquet")
                ):
                    measurement.first_row_s = time.monotonic() - start_time
                if measure_memory:  # Sampling memory is slow, so timed runs do not enable it.
                    with suppress(psutil.Error):
                        usages = [
                            process.memory_full_info() for process in [job, *job.children(True)]
                        ]
                        measurement.pss_gb = max(
                            measurement.pss_gb, sum(usage.pss for usage in usages) / 1e9
                        )
                        measurement.rss_gb = max(
                            measurement.rss_gb, sum(usage.rss for usage in usages) / 1e9
                        )
                with suppress(psutil.TimeoutExpired):
                    job.wait(0.5 if measure_memory else 0.05)
            measurement.elapsed_s = time.monotonic() - start_time
            if job.returncode:
                log_file.seek(0)
                raise subprocess.SubprocessError(log_file.read().decode())
        return measurement

    def measure_stages(self, inputs):
        """Return the CPU seconds (3,) of decoding, the model and the CRF, and the frame count.

        The stages run on `inputs` one after another, in this process.
        """
        settings = JobSettings.from_options(None, {}, preset=self.preset)
        model = find_model(settings.model)
        runtime = load_runtime(model, settings)
        stage_cpu_s = np.zeros(3)
        frame_count = 0
        for source in find_inputs([inputs]):
            timestamps = [time.process_time()]
            index = index_video(source)
            with VideoReader(source, index, select_frames(index), settings.decode) as reader:
                schedule = LookSchedule(model, settings, reader.frame_rate)
                frames = list(reader.iter_frames())
            timestamps.append(time.process_time())
            tracker = BatchTracker(runtime, schedule, 0, len(frames), len(frames), handover=Seam())
            estimates = tracker.push(frames) + tracker.finish()
            timestamps.append(time.process_time())
            for estimate in estimates:
                to_row(estimate, source.video, settings.crf)
            stage_cpu_s += np.diff([*timestamps, time.process_time()])
            frame_count += len(frames)
        return stage_cpu_s, frame_count
