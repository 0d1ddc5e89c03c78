"""Scores a mask table, or directories of PNG masks, against ground-truth masks."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Literal, get_args

from tqdm import tqdm

from uvos_stream.errors import InputError, UsageError
from uvos_stream.labels.discovery import LabelledSequence, find_labelled_sequences
from uvos_stream.labels.mask_file import VOID_ID, read_ids
from uvos_stream.masks.reader import MaskTable, NoTableError
from uvos_stream.masks.video_names import build_file_names, get_video_stems
from uvos_stream.metrics.davis import average_metrics, summarise_sequence
from uvos_stream.metrics.frame import compute_boundary_f, compute_flicker
from uvos_stream.metrics.objects import IntegerIdMap, SequenceScore, score_sequence
from uvos_stream.storage.uri import is_bucket
from uvos_stream.structures import IdMap, Mask, compute_iou

Protocol = Literal["union", "unsupervised", "semi-supervised"]
"""`union` is the DAVIS 2016 protocol, which merges all objects. The others are from DAVIS 2017."""
IdMapLoaders = dict[int, Callable[[], IntegerIdMap]]
"""Maps a frame index to a function that loads the frame's predicted id map."""


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate_predictions`. All metrics are percentages."""

    overall_metrics: dict[str, float]
    sequence_metrics: dict[str, dict[str, float]]
    frame_counts: dict[str, int]
    """The number of scored frames in each sequence."""
    missing_sequences: list[str]
    """The names of the labelled sequences that have no predictions."""
    sequence_scores: dict[str, SequenceScore] = field(default_factory=dict)
    """Each sequence's per-object scores and id switches. It is empty for the `union` protocol."""


def evaluate_predictions(
    predictions: str | Path,
    ground_truth: str | Path,
    *,
    protocol: Protocol = "union",
    split: str | None = None,
    sequence_names: Collection[str] = (),
    progress: bool = False,
) -> Evaluation:
    """Score `predictions` against the labelled sequences in the directory `ground_truth`.

    `predictions` is a mask table or a directory of PNG masks. `split` and `sequence_names` restrict
    the evaluation to a subset of the sequences. Sequences that have no predictions are not scored,
    and are listed in the result's `missing_sequences`.
    """
    if protocol not in get_args(Protocol):
        raise UsageError(
            f"Unknown protocol {protocol}. Choose one of: {', '.join(get_args(Protocol))}."
        )
    sequences = find_labelled_sequences(ground_truth, split)
    if unknown_names := set(sequence_names) - {sequence.name for sequence in sequences}:
        subset = f"The split {split} of {ground_truth}" if split else ground_truth
        raise UsageError(f"{subset} has no sequence named {', '.join(sorted(unknown_names))}.")
    if sequence_names:
        sequences = [sequence for sequence in sequences if sequence.name in sequence_names]
    try:
        loader_factories = dict(_iter_table_predictions(MaskTable(predictions), sequences))
    except NoTableError:
        if is_bucket(str(predictions)):
            raise
        loader_factories = dict(_iter_png_predictions(Path(predictions), sequences))
    matched_sequences = [sequence for sequence in sequences if sequence.name in loader_factories]
    if not matched_sequences:
        raise UsageError(
            f"{predictions} contains none of the sequences in {ground_truth}, such as "
            f"{sequences[0].name}. A video's file must have the same name as its directory of "
            "ground-truth masks."
        )
    if len(matched_sequences) > len(loader_factories):
        raise UsageError(
            f"{ground_truth} has several sequences with the same name. Pass the directory of a "
            "single data set as --truth."
        )
    pool = ThreadPoolExecutor(4)
    try:
        result_iterator = pool.map(
            lambda sequence: _evaluate_sequence(
                sequence, loader_factories[sequence.name](), protocol
            ),
            matched_sequences,
        )
        progress_bar = tqdm(
            result_iterator,
            total=len(matched_sequences),
            unit="sequence",
            leave=False,
            disable=not progress,
        )
        results = {
            sequence.name: result
            for sequence, result in zip(matched_sequences, progress_bar, strict=True)
        }
    finally:
        pool.shutdown(cancel_futures=True)
    sequence_metrics = {name: metrics for name, (metrics, _, _) in results.items()}
    sequence_scores = {name: score for name, (_, _, score) in results.items() if score}
    object_metrics = [
        object_score.metrics
        for sequence_score in sequence_scores.values()
        for object_score in sequence_score.objects.values()
    ]
    return Evaluation(
        average_metrics(sequence_metrics.values() if protocol == "union" else object_metrics),
        sequence_metrics,
        {name: frame_count for name, (_, frame_count, _) in results.items()},
        [sequence.name for sequence in sequences if sequence.name not in loader_factories],
        sequence_scores,
    )


def _iter_table_predictions(
    table: MaskTable, sequences: list[LabelledSequence]
) -> Iterator[tuple[str, Callable[[], IdMapLoaders]]]:
    """Yield the name and a loader factory for each of `sequences` that has rows in `table`."""

    def build_loaders(video: str) -> IdMapLoaders:
        return {row.frame: row.id_map for row in table.rows(video)}

    videos_by_name = defaultdict(set)
    for video, name in [*get_video_stems(table).items(), *build_file_names(table).items()]:
        videos_by_name[name].add(video)
    for sequence in sequences:
        videos = videos_by_name[sequence.name]
        if sequence.source and sequence.source.as_posix() in videos:
            videos = {sequence.source.as_posix()}
        if len(videos) > 1:
            raise UsageError(
                f"The ground-truth sequence {sequence.name} matches several videos: "
                f"{sorted(videos)}. Rename its directory to the name that "
                "`uvos export --format png` uses for the correct video."
            )
        for video in videos:
            if next(table.rows(video), None):
                yield sequence.name, partial(build_loaders, video)


def _iter_png_predictions(
    root: Path, sequences: list[LabelledSequence]
) -> Iterator[tuple[str, Callable[[], IdMapLoaders]]]:
    """Yield the name and a loader factory for each of `sequences` that has PNGs below `root`."""

    def build_loaders(mask_paths: dict[int, Path], sequence: LabelledSequence) -> IdMapLoaders:
        # Other tools name a mask after its frame's file, and those names need not start from 0.
        index_by_stem = {path.stem: index for index, path in enumerate(sequence.frames)}
        if all(path.stem in index_by_stem for path in mask_paths.values()):
            mask_paths = {index_by_stem[path.stem]: path for path in mask_paths.values()}
        return {index: partial(_read_prediction, path) for index, path in mask_paths.items()}

    paths_by_name = {sequence.name: sequence.masks for sequence in find_labelled_sequences(root)}
    for sequence in sequences:
        if sequence.name in paths_by_name:
            yield sequence.name, partial(build_loaders, paths_by_name[sequence.name], sequence)


def _read_prediction(path: Path) -> IntegerIdMap:
    """Return the (height, width) id map in `path`, with `VOID_ID` replaced by background."""
    id_map = read_ids(path)
    return id_map * (id_map != VOID_ID)


def _evaluate_sequence(
    sequence: LabelledSequence, loaders: IdMapLoaders, protocol: Protocol
) -> tuple[dict[str, float], int, SequenceScore | None]:
    """Return the metrics, the number of scored frames and the per-object scores of `sequence`.

    The per-object scores are None if `protocol` is "union".
    """
    if sequence.unmatched_masks:
        raise InputError(
            f"The ground-truth mask {sequence.unmatched_masks[0]} has no frame. "
            "Rename or remove it."
        )
    if missing_frames := [index for index in sequence.masks if index not in loaders]:
        raise InputError(
            f"{sequence.name}: the predictions lack {len(missing_frames)} of its labelled frames, "
            f"starting with frame {missing_frames[0]}. Segment the entire video, without --fps."
        )
    end_frames = {0, max(len(sequence.frames) - 1, *loaders)}
    scored_frames = sequence.masks.keys() - end_frames
    if protocol == "unsupervised" or not scored_frames:
        scored_frames = set(sequence.masks)
    frames = _iter_id_maps(sequence, loaders)
    if protocol == "union":
        return _score_union(frames, scored_frames), len(scored_frames), None
    id_map_pairs = (
        (prediction, ground_truth)
        for frame_index, prediction, ground_truth in frames
        if frame_index in scored_frames
    )
    score = score_sequence(id_map_pairs, match_ids=protocol == "unsupervised")
    return score.metrics, len(scored_frames), score


def _iter_id_maps(
    sequence: LabelledSequence, loaders: IdMapLoaders
) -> Iterator[tuple[int, IntegerIdMap, IdMap]]:
    """Yield the index, predicted id map and ground-truth id map of each labelled frame.

    Both maps have shape (height, width). Raise `InputError` if their shapes differ.
    """
    for frame_index, path in sequence.masks.items():
        prediction = loaders[frame_index]()
        ground_truth = read_ids(path)
        if prediction.shape != ground_truth.shape:
            raise InputError(
                f"{path} is {ground_truth.shape[1]}x{ground_truth.shape[0]}, but the predicted "
                f"mask is {prediction.shape[1]}x{prediction.shape[0]}. Segment frames of the same "
                "size as the ground truth."
            )
        yield frame_index, prediction, ground_truth


def _score_union(
    frames: Iterator[tuple[int, IntegerIdMap, IdMap]], scored_frames: Collection[int]
) -> dict[str, float]:
    """Return the metrics of `frames`, with all objects merged into one mask.

    J and F cover `scored_frames`. Flicker covers every run of three consecutive `frames`, and is
    omitted if there is none.
    """
    j_scores = []
    f_scores = []
    flicker_scores = []
    recent_masks: deque[Mask] = deque(maxlen=3)
    previous_index = -1
    for frame_index, prediction, ground_truth in frames:
        mask = prediction > 0
        gt_mask = ground_truth > 0
        valid_mask = ground_truth != VOID_ID
        if frame_index in scored_frames:
            j_scores.append(compute_iou(mask, gt_mask, valid_mask))
            f_scores.append(compute_boundary_f(mask, gt_mask, valid_mask))
        if frame_index - 1 != previous_index or (
            recent_masks and recent_masks[-1].shape != mask.shape
        ):
            recent_masks.clear()
        recent_masks.append(mask)
        previous_index = frame_index
        if len(recent_masks) == 3:
            flicker_scores.append(100 * compute_flicker(*recent_masks))
    return summarise_sequence(j_scores, f_scores) | (
        {"flicker": fmean(flicker_scores)} if flicker_scores else {}
    )
