"""Speed and accuracy of uvos and the baselines: `python -m benchmarks.speed DAVIS_CLIPS`.

DAVIS_CLIPS contains `val/NAME.mp4` and `truth.zip`. uvos is timed as a whole command, including
start-up, on three copies of the clips (one copy for `best`). --plot requires the `bench` extra.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

import click
import numpy as np
import pyarrow.parquet as pq

from benchmarks import peers
from benchmarks.harness import UVOS_COMMAND, time_command
from benchmarks.interfaces import time_interfaces
from tests.clips import read_first_frames
from uvos_stream.labels.mask_file import read_mask
from uvos_stream.metrics.evaluate import evaluate_predictions
from uvos_stream.metrics.frame import compute_boundary_f
from uvos_stream.structures import compute_iou


def measure_uvos(clip_paths, gt_directory, temporary_directory, model, preset, options=()):
    """Run `uvos segment` on `clip_paths`, and return its frames/s and its J&F."""
    run_directory = Path(tempfile.mkdtemp(dir=temporary_directory))
    input_directory = run_directory / "footage"
    output_directory = run_directory / "masks"
    for copy_index in range(1 if preset == "best" else 3):
        (input_directory / str(copy_index)).mkdir(parents=True)
        for path in clip_paths:  # Only the first copy's names match the ground truth.
            shutil.copy(path, input_directory / str(copy_index) / f"{copy_index or ''}{path.name}")
    command = [*UVOS_COMMAND, "segment", input_directory, "--out", output_directory]
    elapsed_s = time_command(*command, "--model", model, "--preset", preset, *options)
    fps = len(pq.read_table(output_directory, columns=["frame"])) / elapsed_s
    return fps, evaluate_predictions(output_directory, gt_directory).overall_metrics["jf_mean"]


def plot_results(results, path):
    """Plot J&F against frames/s for `results`, and save the image to `path`."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for name, (fps, score) in results.items():
        if name.startswith("uvos"):
            axes.plot(fps, score, "o", color="tab:blue" if "rgbl" in name else "tab:green")
            axes.annotate(name[5:], (fps, score), (0, 7), textcoords="offset points", ha="center")
        else:
            axes.axvline(fps, color="grey", linestyle=":")
            axes.text(
                fps,
                0.02,
                name,
                rotation=90,
                ha="right",
                color="grey",
                transform=axes.get_xaxis_transform(),
            )
    axes.set(
        xscale="log", xlabel=f"frames/s on {peers.CORE_COUNT} cores", ylabel="J&F, DAVIS 2016 val"
    )
    axes.margins(0.12, 0.3)
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.argument("davis_clips", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--run",
    "runs",
    multiple=True,
    default=["rgbl:fast", "rgbl:balanced", "rgbl:best", "manet:best"],
    metavar="MODEL:PRESET",
)
@click.option(
    "--frames", "frame_count", default=8, help="The number of frames to time each baseline on."
)
@click.option("--sam/--no-sam", "include_sam", default=True)
@click.option(
    "--interfaces/--no-interfaces",
    "include_interfaces",
    default=True,
    help="Also time each interface.",
)
@click.option("--plot", "plot_path", type=Path, help="Write a plot of accuracy against speed here.")
def main(davis_clips, runs, frame_count, include_sam, include_interfaces, plot_path):
    clip_paths = sorted((davis_clips / "val").glob("*.mp4"))
    frames = read_first_frames(clip_paths[0], frame_count + 1)
    subprocess.run([*UVOS_COMMAND, "models", "download"], check=True, capture_output=True)
    results = {"paper pipeline": (peers.measure_paper_pipeline(frames[1:]), None)}

    def report_result(name, fps, score=None):
        results[name] = (fps, score)
        speedup = fps / results["paper pipeline"][0]
        score_text = f"  J&F {score:.1f}" if score else ""
        print(f"{name:28}{fps:8.2f} frames/s{speedup:8.1f}x{score_text}", flush=True)

    report_result("paper pipeline", *results["paper pipeline"])
    report_result("plain loop, encoder only", peers.measure_eager_encoder(frames * 3))
    with tempfile.TemporaryDirectory() as directory:
        temporary_directory = Path(directory)
        shutil.unpack_archive(
            davis_clips / "truth.zip", gt_directory := temporary_directory / "truth"
        )
        if include_sam:
            gt_masks = [
                read_mask(path)[0] for path in sorted((gt_directory / clip_paths[0].stem).iterdir())
            ]
            fps, id_maps = peers.measure_sam2(frames, gt_masks[0])
            mask_pairs = [
                (id_map > 0, gt_mask)
                for id_map, gt_mask in zip(id_maps, gt_masks[1:], strict=False)
            ]
            scores = [(compute_iou(*pair), compute_boundary_f(*pair)) for pair in mask_pairs]
            report_result("SAM 2.1 tiny, prompted", fps, 100 * np.mean(scores))
            print(f"  (SAM's score covers only {len(id_maps)} frames of {clip_paths[0].stem})")
        for model, preset in (run.split(":") for run in runs):
            report_result(
                f"uvos {model} {preset}",
                *measure_uvos(clip_paths, gt_directory, temporary_directory, model, preset),
            )
    if plot_path:
        plot_results(results, plot_path)
    if include_interfaces:
        time_interfaces()


if __name__ == "__main__":
    main()
