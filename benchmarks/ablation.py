"""Ablation studies on the held-out videos. DATA is the training data directory.

python -m benchmarks.ablation crf DATA      accuracy and CPU time of each CRF on the same estimates
python -m benchmarks.ablation looks DATA    the effect of the propagator and of the window
python -m benchmarks.ablation parts DATA    RGBL with each component removed, briefly retrained
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import click
import cv2
import numpy as np
import torch

from tests.clips import open_reader
from uvos_stream.config import parse_overrides
from uvos_stream.crf.postprocess import to_row
from uvos_stream.labels.discovery import find_labelled_sequences
from uvos_stream.labels.mask_file import read_ids
from uvos_stream.looks.batch_tracker import BatchTracker
from uvos_stream.looks.schedule import LookSchedule
from uvos_stream.metrics.frame import compute_boundary_f
from uvos_stream.models.file import find_model
from uvos_stream.models.load import load_runtime
from uvos_stream.settings import CrfSettings, Settings
from uvos_stream.structures import compute_iou
from uvos_stream.train.batches import SeededClip
from uvos_stream.train.job import TrainJob, plan_job, read_recipe
from uvos_stream.train.labelled_image import LabelledImage, read_instance_info
from uvos_stream.train.loop import prepare_training, run_training

ABLATION_OVERRIDES = {
    "all parts": {},
    "no centre": {"model.rgbl.centre": "none"},
    "no boundary attention": {"model.rgbl.boundary": "none"},
    "no local graph": {"model.rgbl.local_layers": 0},
    "no global graph": {"model.rgbl.rounds": 0},
    "no motion cue": {"model.motion": False},
}
WINDOW_COUNT = 150


@click.group(help=__doc__.replace("\n\n", "\n\n\b\n"))
def main():
    cv2.setNumThreads(1)
    torch.set_num_threads(1)


def iter_video_estimates(data_directory, overrides):
    """Yield each held-out DAVIS sequence with its mask estimates under the settings `overrides`."""
    settings = Settings.from_layers(overrides=overrides)
    model = find_model(settings.model)
    runtime = load_runtime(model, settings)
    for sequence in find_labelled_sequences(Path(data_directory) / "taught/held"):
        if sequence.name.startswith("davis"):
            with open_reader(sequence.source) as reader:
                schedule = LookSchedule(model, settings, reader.frame_rate)
                frame_count = len(reader)
                tracker = BatchTracker(runtime, schedule, 0, frame_count, frame_count)
                yield (
                    sequence,
                    tracker.push(schedule.read(reader, 0, frame_count)) + tracker.finish(),
                )


def evaluate_union_masks(video_estimates, backend="fast"):
    """Return a report line with the union mask's J&F and the CPU time of the CRF `backend`."""
    video_scores = []
    cpu_times_s = []
    for sequence, estimates in video_estimates:
        frame_scores = []
        for estimate in (
            estimate for estimate in estimates if estimate.info.frame in sequence.masks
        ):
            start_time = time.process_time()
            row = to_row(estimate, sequence.name, CrfSettings(backend=backend))
            cpu_times_s.append(time.process_time() - start_time)
            path = sequence.masks[row.frame]
            gt_mask = LabelledImage(None, read_ids(path), read_instance_info(path)).subject_mask
            frame_scores += [
                compute_iou(row.mask(), gt_mask),
                compute_boundary_f(row.mask(), gt_mask),
            ]
        video_scores.append(fmean(frame_scores))
    return (
        f"J&F {100 * fmean(video_scores):.1f}   CRF stage {1000 * fmean(cpu_times_s):.1f} ms/frame"
    )


@torch.no_grad()
def evaluate_selection(job):
    """Return a report line with the IoU of the selection head of `job` among similar distractors.

    The windows are synthesised from held-out still images, and their subjects may pause.
    """
    module, loader = prepare_training(job, torch.device("cpu"))
    still_cache = loader.dataset.val_caches["stills"]
    sampler = replace(still_cache.sampler, use_lookalikes=True)
    cache_directory = still_cache.directory.with_name("windows")
    window_cache = replace(still_cache, sampler=sampler, directory=cache_directory)
    ious = [
        module.eval()(loader.collate_clips(SeededClip(window_cache.get_clip(index))), 1.0)[1]
        for index in range(WINDOW_COUNT)
    ]
    scores = 100 * np.array([float(window_ious.mean()) for window_ious in ious])
    return f"selection IoU {scores.mean():.1f} ± {scores.std() / WINDOW_COUNT**0.5:.1f}"


@main.command("crf")
@click.argument("data")
def ablate_crf(data):
    video_estimates = list(iter_video_estimates(data, {}))
    for backend in ("none", "fast", "dense"):
        print(f"{backend:26}{evaluate_union_masks(video_estimates, backend)}", flush=True)


@main.command("looks")
@click.argument("data")
def ablate_keyframe_schedule(data):
    for name, overrides in {
        "defaults": {},
        "window of 1 frame": {"window.frames": 1},
        "inference on every frame": {"looks.per_second": 24},
    }.items():
        print(f"{name:26}{evaluate_union_masks(iter_video_estimates(data, overrides))}", flush=True)


@main.command("parts")
@click.argument("data")
@click.option("--steps", default=100)
@click.option(
    "--part",
    "ablation_names",
    multiple=True,
    type=click.Choice(ABLATION_OVERRIDES),
    default=list(ABLATION_OVERRIDES),
)
@click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Override a recipe key."
)
@click.option("--videos/--no-videos", default=True, help="Also evaluate the held-out videos.")
def ablate_rgbl_components(data, steps, ablation_names, assignments, videos):
    overrides = {"borrow": "rgbl", "choice_only": True, "steps": steps, "data.root": data}
    overrides |= {"optimiser.rate": 4e-4, "optimiser.warmup": 5} | parse_overrides(assignments)
    with tempfile.TemporaryDirectory() as directory:
        base_job = plan_job(read_recipe("rgbl", overrides), directory)
        for name in ablation_names:
            recipe = read_recipe("rgbl", overrides | ABLATION_OVERRIDES[name])
            output_uri = f"{directory}/{name}"
            run_training(
                replace(base_job, recipe=recipe, output_uri=output_uri), torch.device("cpu")
            )
            model = find_model(f"{output_uri}/model.safetensors")
            reports = [
                evaluate_selection(
                    TrainJob(recipe, base_job.splits, output_uri, borrow_model=model)
                )
            ]
            reports += (
                [evaluate_union_masks(iter_video_estimates(data, {"model": model.name}))]
                if videos
                else []
            )
            print(f"{name:26}{'   '.join(reports)}", flush=True)


if __name__ == "__main__":
    main()
