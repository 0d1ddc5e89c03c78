"""J and F against ground truth, and the calibration of the `score` and `doubt` columns."""

import tempfile
from statistics import fmean

import numpy as np

from benchmarks.subjects.result import Check, check_minimum
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.writer import build_file_metadata, write_rows

MIN_CORRECT_J = 60


def evaluate_cameras(results):
    for result in results:
        yield f"{result.clip}J {result.mean_j:.1f}, {len(result.subject_ids)} ids"
    yield Check(
        "cameras, J on all clips", f"{fmean(result.mean_j for result in results):.1f}", None
    )
    held_out_js = [result.mean_j for result in results if not result.clip.is_in_training_set]
    if held_out_js:
        yield check_minimum(
            f"cameras, J on the {len(held_out_js)} held-out clips", fmean(held_out_js), 86
        )
    else:
        yield Check("cameras, J on held-out clips", "no clips", False)


def evaluate_held_out(results):
    pseudo_label_results = [result for result in results if result.clip.name.startswith("davis17-")]
    gt_results = [result for result in results if result not in pseudo_label_results]
    for result in pseudo_label_results:
        yield f"{result.clip}union {result.mean_jf:.1f}, {_format_object_scores(result)}"
    for result in gt_results:
        yield f"{result.clip}union {result.mean_jf:.1f}, {len(result.subject_ids)} ids"
    for name, value in (
        ("DAVIS 2017 unsupervised J&F, pseudo-labels", _compute_object_jf(pseudo_label_results)),
        ("J&F of the union, pseudo-labels", _compute_union_jf(pseudo_label_results)),
        ("J&F of the union, DAVIS 2016 ground truth", _compute_union_jf(gt_results)),
    ):
        yield Check(f"held, {name}", f"{value:.1f}", None)


def evaluate_davis17(results):
    for result in results:
        yield f"{result.clip}{_format_object_scores(result)}"
    yield check_minimum("DAVIS 2017 unsupervised, J&F", _compute_object_jf(results), 78)


def evaluate_davis16(results, name_suffix, target):
    for result in results:
        yield f"{result.clip}union {result.mean_jf:.1f}, {len(result.subject_ids)} ids"
    yield check_minimum(
        f"DAVIS 2016 val{name_suffix}, J&F of the union", _compute_union_jf(results), target
    )


def evaluate_calibration(results):
    """Yield checks that a low `score` and a high `doubt` predict a low J in `results`.

    A frame without a mask has no `score`. If it has a ground-truth subject, it is ranked by
    `1 - presence`, so that a confident false negative is penalised instead of being excluded or
    counted as a low score. Frames that are correctly empty are excluded.
    """
    samples = [
        (
            result.union_scores[row.frame][0],
            1 - row.presence if row.score is None else row.score,
            row.area,
        )
        for result in results
        for row in result.rows
        if row.frame in result.union_scores
        and (row.area or result.union_scores[row.frame][0] < 100)
    ]
    js, scores, areas = np.array(samples).T
    is_incorrect = js < MIN_CORRECT_J
    has_mask = areas > 0
    doubts = [_compute_doubt(result.rows) for result in results]
    for result, doubt in zip(results, doubts, strict=True):
        mean_score = np.mean([row.score for row in result.rows if row.area] or [np.nan])
        yield f"{result.clip}J {result.mean_j:.1f}, score {mean_score:.3f}, doubt {doubt:.3f}"
    yield (
        f"{is_incorrect.sum()} of {len(js)} frames have J under {MIN_CORRECT_J}, so one decile can "
        f"contain {min(1, len(js) // 10 / max(1, is_incorrect.sum())):.0%} of them. "
        f"{np.sum(~has_mask)} are empty, and are ranked by 1 - presence."
    )
    recall = _compute_lowest_decile_recall(scores, is_incorrect)
    masked_recall = _compute_lowest_decile_recall(scores[has_mask], is_incorrect[has_mask])
    measurement = f"{recall:.0%} (target 50%); {masked_recall:.0%} among frames with a mask"
    yield Check("score, incorrect frames in its lowest decile", measurement, recall >= 0.5)
    incorrect_mean = scores[has_mask & is_incorrect].mean()
    correct_mean = scores[has_mask & ~is_incorrect].mean()
    measurement = (
        f"{incorrect_mean:.2f} on incorrect masks, {correct_mean:.2f} on correct ones "
        "(target: 0.1 lower)"
    )
    yield Check("score, low on incorrect masks", measurement, incorrect_mean <= correct_mean - 0.1)
    ranks = np.argsort(np.argsort([doubts, [result.mean_j for result in results]]))
    correlation = np.corrcoef(ranks)[0, 1]
    measurement = f"rank correlation with J {correlation:.2f} (target -0.5)"
    yield Check("doubt, high in the worst clips", measurement, correlation <= -0.5)


def _compute_lowest_decile_recall(scores, is_incorrect):
    """Return the fraction of `is_incorrect` (N,) frames in the lowest decile of `scores` (N,)."""
    decile_indices = np.argsort(scores, kind="stable")[: len(scores) // 10]
    return is_incorrect[decile_indices].sum() / is_incorrect.sum() if is_incorrect.any() else 1.0


def _compute_doubt(rows):
    with tempfile.TemporaryDirectory() as directory:
        write_rows(directory, rows, build_file_metadata("", {}))
        return MaskTable(directory).query("SELECT doubt FROM videos")["doubt"][0].as_py()


def _compute_union_jf(results):
    return fmean(result.mean_jf for result in results)


def _compute_object_jf(results):
    return fmean(jf for result in results for jf in result.object_jf_scores)


def _format_object_scores(result):
    score_text = " ".join(f"{jf:.0f}" for jf in result.object_jf_scores)
    return (
        f"{len(result.subject_ids)} ids, {result.sequence_score.id_switches} switches, "
        f"objects {score_text}"
    )
