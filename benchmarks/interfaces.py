"""Wall time of each interface on the sample clip, up to 4K: `python -m benchmarks.interfaces`.

Each value is the duration of a whole process in seconds, with default settings. The live server is
started before its client is timed.
"""

import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import click

from benchmarks.harness import RESOLUTIONS, UVOS_COMMAND, JobHarness, time_command
from benchmarks.live import run_server
from tests.clips import find_innermost_point
from uvos_stream import MaskTable
from uvos_stream.export.options import FORMATS

SHORT_CLIP_FRAMES = 28
CLIP_SPECS = (("480p", SHORT_CLIP_FRAMES), ("480p", 280), ("1080p", 140), ("4K", 56))
ITER_ROWS_SCRIPT = "import sys, uvos_stream; list(uvos_stream.iter_rows(sys.argv[1]))"
SEGMENTER_SCRIPT = """
import sys, av, uvos_stream
segmenter = uvos_stream.Segmenter()
for frame in av.open(sys.argv[1]).decode(video=0):
    segmenter.segment(frame.to_ndarray(format="rgb24"))
"""


def iter_offline_timings(harness, video):
    """Yield the name and wall time on `video` of each interface that needs no server."""
    job = harness.run_job(video)
    yield "segment", job.elapsed_s
    x, y = find_innermost_point(next(MaskTable(job.output_directory).rows(str(video))).mask())
    yield "segment --point", harness.run_job(video, "--point", f"{x},{y}").elapsed_s
    yield "segment --find", harness.run_job(video, "--find", "bird").elapsed_s
    yield "Segmenter", time_command(sys.executable, "-c", SEGMENTER_SCRIPT, video)
    yield "iter_rows", time_command(sys.executable, "-c", ITER_ROWS_SCRIPT, video)
    yield (
        "query",
        time_command(*UVOS_COMMAND, "query", job.output_directory, "SELECT avg(area) FROM masks"),
    )
    for export_format in FORMATS:
        destination = harness.directory / "exported" / export_format
        options = ["--format", export_format, "--to", destination, "--where", "true"]
        yield (
            f"export {export_format}",
            time_command(*UVOS_COMMAND, "export", job.output_directory, *options),
        )
    shutil.rmtree(harness.directory / "exported")


def time_interfaces():
    timings_by_interface = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        harness = JobHarness(Path(directory))
        videos = {
            f"{name} {frame_count}": harness.create_sample_clip(frame_count, RESOLUTIONS[name])
            for name, frame_count in CLIP_SPECS
        }
        for video in videos.values():
            for interface, elapsed_s in iter_offline_timings(harness, video):
                timings_by_interface[interface].append(elapsed_s)
        with run_server("rgbl", "balanced") as (address, _):
            for video in videos.values():
                timings_by_interface["stream"].append(
                    time_command(*UVOS_COMMAND, "stream", video, "--server", address)
                )
    print(f"{'seconds; frames:':18}" + "".join(f"{name:>11}" for name in videos))
    for interface, timings in timings_by_interface.items():
        print(f"{interface:18}" + "".join(f"{elapsed_s:11.1f}" for elapsed_s in timings))


@click.command(help=__doc__)
def main():
    time_interfaces()


if __name__ == "__main__":
    main()
