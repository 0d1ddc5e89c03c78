"""End-to-end checks that training converges.

python -m benchmarks.training finetune DAVIS   learn to select one of two subjects from a few masks
python -m benchmarks.training overfit DAVIS    overfit each paper's network to a tiny clip
"""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import click
import cv2
import numpy as np
import torch

import uvos_stream
from benchmarks.harness import UVOS_COMMAND
from tests.clips import write_video
from uvos_stream.labels.discovery import find_labelled_sequences
from uvos_stream.labels.mask_file import read_mask
from uvos_stream.structures import compute_iou
from uvos_stream.train.job import plan_job, read_recipe
from uvos_stream.train.loop import run_training


@click.group(help=__doc__.replace("\n\n", "\n\n\b\n"))
@click.pass_context
def main(context):
    context.obj = Path(context.with_resource(tempfile.TemporaryDirectory()))


@main.command("finetune")
@click.argument("davis")
@click.pass_obj
def benchmark_finetuning(directory, davis):
    """Fine-tune on a composite of a dancer and a flamingo, and print J before and after.

    Only the dancer is labelled, in every tenth frame.
    """
    sequences = {sequence.name: sequence for sequence in find_labelled_sequences(davis, "train")}
    background = sequences["flamingo"]
    foreground = sequences["dance-jump"]
    frames = []
    gt_masks = []
    for index in range(60):
        mask = np.roll(read_mask(foreground.masks[index])[0], 230, 1)
        foreground_pixels = np.roll(
            cv2.imread(str(foreground.frames[index]), cv2.IMREAD_COLOR_RGB), 230, 1
        )
        frames.append(
            np.where(
                mask[..., None],
                foreground_pixels,
                cv2.imread(str(background.frames[index]), cv2.IMREAD_COLOR_RGB),
            )
        )
        gt_masks.append(mask)
    (directory / "data/two").mkdir(parents=True)
    write_video(clip_path := directory / "data/two.mp4", frames)
    for index in range(0, 60, 10):
        cv2.imwrite(str(directory / f"data/two/{index:05d}.png"), gt_masks[index] * np.uint8(255))

    def evaluate_model(model):
        rows = [row for row in uvos_stream.iter_rows(clip_path, model=model) if row.frame % 10]
        return 100 * np.mean([compute_iou(row.mask(), gt_masks[row.frame]) for row in rows])

    arguments = [
        "train",
        "finetune",
        "--data",
        directory / "data",
        "--out",
        directory / "run",
        "--workers",
        "2",
    ]
    start_time = time.perf_counter()
    subprocess.run([*UVOS_COMMAND, *arguments], check=True)
    elapsed_s = time.perf_counter() - start_time
    baseline_j = evaluate_model("rgbl")
    finetuned_j = evaluate_model(directory / "run/model.safetensors")
    print(
        f"J on the unlabelled frames: {baseline_j:.1f} before, {finetuned_j:.1f} after, "
        f"in {elapsed_s:.0f} s"
    )


@main.command("overfit")
@click.argument("davis", type=Path)
@click.option("--side", default=97, help="The input size. The papers' 473 requires a GPU.")
@click.option("--encoder", default="resnet34")
@click.option("--steps", default=300)
@click.pass_obj
def benchmark_overfitting(directory, davis, side, encoder, steps):
    """Train scaled-down paper recipes on three frames, with AdamW to converge in few steps."""
    for subdirectory in ("JPEGImages", "Annotations"):
        (directory / subdirectory / "bear").mkdir(parents=True)
        for path in sorted((davis / subdirectory / "480p/bear").iterdir())[:30:10]:
            shutil.copy(path, directory / subdirectory / "bear")
    overrides = {
        "model": {"encoder": encoder, "side": side, "nodes": side // 8 + 1},
        "data": {"root": str(directory), "sets": [{}], "held_videos": [], "video_groups": 1},
        "batch.videos": 1,
        "optimiser": {"name": "adamw", "rate": 3e-4, "clip": 1},
        "steps": steps,
    }
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for recipe_name in ("rgbl-resnet50", "manet-resnet101"):
        ious = []
        job = plan_job(read_recipe(recipe_name, overrides), str(directory / recipe_name))
        run_training(job, device, lambda _, metrics, ious=ious: ious.append(metrics["iou"]))
        print(f"{recipe_name.split('-')[0]} on {encoder}: IoU {ious[0]:.3f} to {ious[-1]:.3f}")


if __name__ == "__main__":
    main()
