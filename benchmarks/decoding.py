"""CPU time to read one frame on one core: `python -m benchmarks.decoding`."""

import tempfile
import time
from pathlib import Path

import av
import click
import cv2

from tests.clips import open_reader, read_sample_frames, write_video


def measure_cpu_ms(function, *arguments):
    start_time = time.process_time()
    function(*arguments)
    return 1000 * (time.process_time() - start_time)


def decode_with_ffmpeg(path):
    with av.open(str(path)) as container:
        container.streams.video[0].cctx.thread_count = 1
        for _ in container.decode(video=0):
            pass


def decode_with_reader(path, fps=None):
    with open_reader(path, fps=fps) as reader:
        for _ in reader.iter_frames():
            pass


@click.command()
@click.option("--frames", "frame_count", default=96, show_default=True, help="Frames per clip.")
def main(frame_count):
    cv2.setNumThreads(1)
    frames = read_sample_frames(frame_count, 360, 640)
    print("CPU ms on one core per frame of the file (H.264, keyframe interval 48)")
    print(f"{'size':>10} {'FFmpeg only':>13} {'VideoReader':>11} {'--fps 2':>8}")
    with tempfile.TemporaryDirectory() as directory:
        for size in (854, 480), (1920, 1080), (3840, 2160):
            resized_frames = (cv2.resize(pixels, size) for pixels in frames)
            path = write_video(
                Path(directory) / "a.mp4", resized_frames, options={"g": "48", "crf": "23"}
            )
            totals_ms = (
                measure_cpu_ms(decode_with_ffmpeg, path),
                measure_cpu_ms(decode_with_reader, path),
                measure_cpu_ms(decode_with_reader, path, 2),
            )
            ffmpeg_ms, reader_ms, sampled_ms = (total_ms / len(frames) for total_ms in totals_ms)
            print(f"{size[1]:>9}p {ffmpeg_ms:>13.1f} {reader_ms:>11.1f} {sampled_ms:>8.1f}")


if __name__ == "__main__":
    main()
