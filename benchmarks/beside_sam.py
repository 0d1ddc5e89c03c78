"""Mask hints compared with SAM 2.1 tiny: `python -m benchmarks.beside_sam FOOTAGE NAME...`.

Both track whole sequences from each object's first mask. uvos is timed through `iter_rows`, so its
time includes model loading and decoding.
"""

import time
from pathlib import Path
from statistics import fmean

import click
import numpy as np

import uvos_stream as uvos
from benchmarks import peers
from benchmarks.subjects.clips import ClipCatalogue
from tests.clips import read_first_frames
from uvos_stream.metrics.objects import score_sequence


@click.command(help=__doc__)
@click.argument("footage", type=click.Path(exists=True, path_type=Path))
@click.argument("names", nargs=-1, required=True)
def main(footage, names):
    elapsed_s = {"uvos": 0, "SAM": 0}
    frame_count = 0
    for name in names:
        video_path = footage / f"davis16/val/{name}.mp4"
        ground_truth = ClipCatalogue(footage, None, None).open_ground_truth("davis17", name)
        gt_id_maps = [ground_truth[frame] for frame in ground_truth.paths]
        hints = [
            {"id": int(object_id), "mask": gt_id_maps[0] == object_id}
            for object_id in np.unique(gt_id_maps[0])[1:]
        ]
        start_time = time.perf_counter()
        uvos_id_maps = [row.id_map() for row in uvos.iter_rows(video_path, hints=hints)][1:]
        elapsed_s["uvos"] += time.perf_counter() - start_time
        sequence_fps, sam_id_maps = peers.measure_sam2(
            read_first_frames(video_path, len(gt_id_maps)), gt_id_maps[0]
        )
        elapsed_s["SAM"] = elapsed_s["SAM"] + len(sam_id_maps) / sequence_fps
        frame_count = frame_count + len(sam_id_maps)
        for method, id_maps in (("uvos", uvos_id_maps), ("SAM", sam_id_maps)):
            score = score_sequence(zip(id_maps, gt_id_maps[1:-1], strict=False), match_ids=False)
            jf_scores = [object_score.metrics["jf_mean"] for object_score in score.objects.values()]
            print(
                f"{name:20}{method:6}J&F {fmean(jf_scores):.1f} over {len(jf_scores)} objects",
                flush=True,
            )
    uvos_fps, sam_fps = (frame_count / total_s for total_s in elapsed_s.values())
    print(f"{uvos_fps:.1f} frames/s vs. {sam_fps:.3f}: {uvos_fps / sam_fps:.0f}x (target 50)")


if __name__ == "__main__":
    main()
