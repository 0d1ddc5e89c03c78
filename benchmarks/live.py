"""Live server benchmarks. Each starts its own `uvos serve` and connects to it as a client.

python -m benchmarks.live accuracy DAVIS    J&F on val, frame by frame
python -m benchmarks.live realtime DAVIS    one stream at 24 frames/s
python -m benchmarks.live soak DAVIS        8 such streams; the target applies at --seconds 600
"""

import asyncio
import json
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

import click
import numpy as np
import psutil
from websockets.asyncio.client import connect

from benchmarks.harness import SIZE_480P, UVOS_COMMAND
from tests.clips import read_first_frames
from tests.live.helpers import encode_image
from tests.servers import find_free_port, wait_for_http
from uvos_stream.labels.discovery import find_labelled_sequences
from uvos_stream.labels.mask_file import read_mask
from uvos_stream.live.client.connection import Client
from uvos_stream.masks.row import MaskRow
from uvos_stream.metrics.davis import average_metrics, summarise_sequence
from uvos_stream.metrics.frame import compute_boundary_f
from uvos_stream.structures import compute_iou

davis_argument = click.argument("davis", type=click.Path(exists=True, path_type=Path))
model_option = click.option("--model", default="rgbl", show_default=True)
preset_option = click.option("--preset", default="balanced", show_default=True)
split_option = click.option("--split", default="val", show_default=True)
FPS = 24


@dataclass
class StreamLog:
    """The scheduled send time, the latency and the response of each frame of a stream."""

    send_times_s: list[float] = field(default_factory=list)
    latencies_s: list[float] = field(default_factory=list)
    responses: list[dict] = field(default_factory=list)

    @property
    def has_row(self) -> list[bool]:
        """For each frame, True if it was segmented, and False if it was dropped."""
        return ["rle" in response for response in self.responses]

    def get_latencies_ms(self, start_s: float = 0, stop_s: float = np.inf) -> np.ndarray:
        """Return the latencies of the segmented frames that were sent in [`start_s`, `stop_s`)."""
        send_times = np.array(self.send_times_s)
        is_selected = np.array(self.has_row) & (start_s <= send_times) & (send_times < stop_s)
        return 1000 * np.array(self.latencies_s)[is_selected]


@contextmanager
def run_server(model: str, preset: str) -> Iterator[tuple[str, psutil.Process]]:
    """Run `uvos serve` with recording enabled, and yield its address and process."""
    port = find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        options = ["--port", str(port), "--model", model, "--preset", preset, "--out", directory]
        with subprocess.Popen([*UVOS_COMMAND, "serve", *options]) as process:
            try:
                wait_for_http(f"http://127.0.0.1:{port}/healthz", process, timeout_s=300)
                yield f"127.0.0.1:{port}", psutil.Process(process.pid)
            finally:
                process.terminate()


def load_davis_frames(davis_directory: Path, split: str) -> tuple[list[bytes], list[Path]]:
    """Return the 480p JPEG frames of all sequences in `split`, and their ground-truth paths."""
    sequences = find_labelled_sequences(davis_directory, split)
    frames = [path.read_bytes() for sequence in sequences for path in sequence.frames]
    return frames, [path for sequence in sequences for path in sequence.masks.values()]


async def stream_frames(address: str, frames: list[bytes], duration_s: float) -> StreamLog:
    """Send `frames` at `FPS` for `duration_s` without waiting for responses, and return the log.

    Latency is measured from each frame's scheduled send time.
    """
    log = StreamLog()
    scheduled_times = deque[float]()
    frame_count = round(FPS * duration_s)
    async with connect(f"ws://{address}/v1/stream", compression=None, proxy=None) as socket:
        start_time = time.monotonic()

        async def send_frames() -> None:
            for index, frame in enumerate(islice(cycle(frames), frame_count)):
                await asyncio.sleep(start_time + index / FPS - time.monotonic())
                scheduled_times.append(start_time + index / FPS)
                await socket.send(frame)

        send_task = asyncio.create_task(send_frames())
        for index in range(frame_count):
            response = json.loads(await socket.recv())
            if response["frame"] != index or "error" in response:
                raise click.ClickException(f"Unexpected response to frame {index}: {response}")
            log.send_times_s.append(scheduled_times[0] - start_time)
            log.latencies_s.append(time.monotonic() - scheduled_times.popleft())
            log.responses.append(response)
        await send_task
    return log


def print_scores(responses: list[dict], gt_paths: list[Path]) -> None:
    """Print the mean J of `responses`. A dropped frame keeps the last mask, as in a viewer."""
    scores = {True: [], False: []}
    mask = False
    for response, path in zip(responses, cycle(gt_paths)):
        gt_mask, valid_mask = read_mask(path)
        mask = MaskRow.from_dict(response).mask() if "rle" in response else mask
        scores["rle" in response].append(
            100 * compute_iou(np.broadcast_to(mask, gt_mask.shape), gt_mask, valid_mask)
        )
    print(f"J of segmented frames {np.mean(scores[True]):.1f}", end="; ")
    print(f"of all frames, using the last mask {np.mean(scores[True] + scores[False]):.1f}")


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("accuracy")
@davis_argument
@model_option
@preset_option
@click.option("--sequences", "sequence_count", default=20, show_default=True)
@split_option
def benchmark_accuracy(
    davis: Path, model: str, preset: str, sequence_count: int, split: str
) -> None:
    """Measure J&F, sending each frame after the previous response. The target is 83."""
    sequence_metrics = []
    with run_server(model, preset) as (address, _):
        for sequence in find_labelled_sequences(davis, split)[:sequence_count]:
            with Client(address) as client:
                rows = [client.segment(path.read_bytes()) for path in sequence.frames]
            scores = []
            for frame_index in list(sequence.masks)[1:-1]:
                mask = rows[frame_index].mask()
                gt_mask, valid_mask = read_mask(sequence.masks[frame_index])
                scores.append(
                    (
                        compute_iou(mask, gt_mask, valid_mask),
                        compute_boundary_f(mask, gt_mask, valid_mask),
                    )
                )
            sequence_metrics.append(summarise_sequence(*zip(*scores, strict=True)))
            shot_count = sum(row.cut for row in rows)
            print(
                f"{sequence.name:22} J&F {sequence_metrics[-1]['jf_mean']:5.1f}  "
                f"shots {shot_count}",
                flush=True,
            )
    overall_metrics = average_metrics(sequence_metrics)
    print("J&F {jf_mean:.1f}, J {j_mean:.1f}, F {f_mean:.1f}".format(**overall_metrics))


@main.command("realtime")
@davis_argument
@model_option
@preset_option
@split_option
@click.option("--seconds", "duration_s", default=57.0, show_default=True)
@click.option("--video", help="Stream this video at 480p instead of DAVIS, without scoring it.")
def benchmark_realtime(
    davis: Path, model: str, preset: str, split: str, duration_s: float, video: str
) -> None:
    """Measure one stream. The targets are no dropped frames and a p95 latency of 150 ms."""
    frames, gt_paths = load_davis_frames(davis, split)
    if video:
        frames = [
            encode_image(pixels)
            for pixels in read_first_frames(video, round(FPS * duration_s), *SIZE_480P[::-1])
        ]
        duration_s = len(frames) / FPS
    with run_server(model, preset) as (address, _):
        log = asyncio.run(stream_frames(address, frames, duration_s))
    row_count = sum(log.has_row)
    median_ms, p95_ms, max_ms = np.percentile(log.get_latencies_ms(), [50, 95, 100])
    print(
        f"rows/s {row_count / duration_s:.1f}, "
        f"dropped {len(log.send_times_s) - row_count} of {len(log.send_times_s)}"
    )
    print(f"latency, ms: median {median_ms:.0f}, p95 {p95_ms:.0f}, max {max_ms:.0f}")
    if not video:
        print_scores(log.responses, gt_paths)


@main.command("soak")
@davis_argument
@model_option
@preset_option
@split_option
@click.option("--seconds", "duration_s", default=75.0, show_default=True)
@click.option("--clients", "client_count", default=8, show_default=True)
def benchmark_soak(
    davis: Path, model: str, preset: str, split: str, duration_s: float, client_count: int
) -> None:
    """Measure concurrent streams under sustained load.

    The targets are 80% of a single stream's throughput, equal throughput for all clients, and
    stable latency and memory.
    """
    frames, gt_paths = load_davis_frames(davis, split)
    frame_offsets = range(0, len(frames), len(frames) // client_count)[:client_count]
    interval_edges = np.linspace(0, duration_s, 6)
    memory_samples_mb: list[float] = []

    def run_probe_stream(address: str) -> list[str]:
        with Client(address) as client:
            return [
                client.segment(frame, time_s=index / FPS).rle
                for index, frame in enumerate(frames[:8])
            ]

    async def monitor_server(address: str, process: psutil.Process) -> list[str]:
        """Sample memory in each interval, and return the masks of a probe stream under load."""
        probe_masks = None
        start_time = time.monotonic()
        for stop_s in interval_edges[1:]:
            await asyncio.sleep(start_time + stop_s - 0.5 - time.monotonic())
            memory_samples_mb.append(await asyncio.to_thread(measure_uss_mb, process))
            if stop_s == interval_edges[3]:
                probe_masks = await asyncio.to_thread(run_probe_stream, address)
        return probe_masks

    async def run_clients(address: str, process: psutil.Process) -> list:
        streams = (
            stream_frames(address, frames[offset:] + frames[:offset], duration_s)
            for offset in frame_offsets
        )
        return await asyncio.gather(monitor_server(address, process), *streams)

    with run_server(model, preset) as (address, process):
        masks_when_idle = run_probe_stream(address)
        single_stream_log = asyncio.run(stream_frames(address, frames, min(duration_s, 30)))
        masks_under_load, *logs = asyncio.run(run_clients(address, process))
    print("until, s   rows/s      min/max rows p95 latency, ms   memory, MB")
    for start_s, stop_s, memory_mb in zip(
        interval_edges, interval_edges[1:], memory_samples_mb, strict=False
    ):
        latencies_by_client = [log.get_latencies_ms(start_s, stop_s) for log in logs]
        row_counts = [len(latencies) for latencies in latencies_by_client]
        print(
            f"{stop_s:8.0f} {sum(row_counts) / (stop_s - start_s):8.1f} "
            f"{min(row_counts) / max(row_counts):17.2f} "
            f"{np.percentile(np.concatenate(latencies_by_client), 95):15.0f} {memory_mb:12.0f}"
        )
    print("rows per client:", *(sum(log.has_row) for log in logs))
    total_rate = sum(sum(log.has_row) for log in logs) / duration_s
    single_stream_rate = FPS * np.mean(single_stream_log.has_row)
    print(f"rows/s: total {total_rate:.1f}, single stream {single_stream_rate:.1f}")
    print_scores(
        [response for log in logs for response in log.responses],
        [
            path
            for offset, log in zip(frame_offsets, logs, strict=True)
            for path in islice(cycle(gt_paths), offset, offset + len(log.responses))
        ],
    )
    print(
        "probe stream masks, idle vs. under load:",
        "same" if masks_when_idle == masks_under_load else "DIFFER",
    )


def measure_uss_mb(root_process: psutil.Process) -> float:
    """Return the total unshared memory (USS) of `root_process` and its descendants."""
    total_bytes = 0
    for process in [root_process, *root_process.children(recursive=True)]:
        with suppress(psutil.Error):
            total_bytes += process.memory_full_info().uss
    return total_bytes / 1e6


if __name__ == "__main__":
    main()
