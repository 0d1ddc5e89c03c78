"""The entry point of a batch job, which validates and plans it and then launches its actors."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from uvos_stream.crf.postprocess import check_backend
from uvos_stream.errors import UvosError
from uvos_stream.job.hint_checks import prepare_hints
from uvos_stream.job.hint_file import HintSource, read_hints
from uvos_stream.job.input_queue import InputQueue, decision_to_outcome, iter_resume_decisions
from uvos_stream.job.output import JobOutput, ReplacedError
from uvos_stream.job.settings import JobSettings
from uvos_stream.job.summary import Summary
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.records import JobRecord, is_planned
from uvos_stream.masks.writer import build_file_metadata
from uvos_stream.models.file import find_model
from uvos_stream.models.load import prepare_model
from uvos_stream.models.part_prompts import validate_text_prompts
from uvos_stream.storage.store import StorageError
from uvos_stream.storage.uri import normalise_uri
from uvos_stream.video.inputs import Inputs, find_inputs

Location = str | Path
RESUME_MESSAGE = "Finished shards are kept: run the same command again to resume."


class JobInterrupted(KeyboardInterrupt):
    """Raised when Ctrl-C or SIGTERM stops a job. `summary` contains the progress until then."""

    def __init__(self, summary: Summary) -> None:
        super().__init__(summary.stopped)
        self.summary = summary


def segment(
    inputs: Location | Iterable[Location],
    out: Location,
    *,
    model: Location | None = None,
    preset: str | None = None,
    fps: float | None = None,
    start: float | None = None,
    end: float | None = None,
    find: str | Sequence[str] | None = None,
    hints: HintSource | None = None,
    from_list: Location | None = None,
    root: Location | None = None,
    config: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    address: str | None = None,
    gpus: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: bool = False,
) -> Summary:
    """Segment videos into the mask table at `out`, or resume an earlier run into the same table.

    This is the Python equivalent of `uvos segment`. If Ray is already connected, the job uses that
    cluster.

    Args:
        inputs: One or more videos, directories, globs, frame directories, or `s3://` or `gs://`
            objects or prefixes.
        out: The directory or bucket prefix of the mask table.
        model: `rgbl` (the default), `manet` or the path of a model file.
        preset: `fast`, `balanced` (the default) or `best`.
        fps: The number of frames to sample per second. By default, every frame is segmented.
        start: The time in seconds at which to start, inclusive.
        end: The time in seconds at which to stop, exclusive.
        find: Text prompts, as a sequence or a comma-separated string. The objects that match them
            are the subjects. By default, subjects are selected automatically.
        hints: The path of a JSON hints file, or the list that it would contain. In a list, `mask`
            may be an array of shape (height, width) that is non-zero on the object.
        from_list: The path of a text file that lists one additional input on each line.
        root: The prefix that video names are stored relative to, so that the videos can be moved.
        config: The path of a YAML settings file.
        settings: Overrides, with the keys of `--set`. They take precedence over `config`, and the
            named arguments take precedence over both.
        address: The address of a Ray cluster. The default is `RAY_ADDRESS`, or else a private
            local cluster.
        gpus: The maximum number of GPUs to use. By default, all are used.
        overwrite: Replace the rows of inputs whose content, hints or mask settings have changed.
        dry_run: Report the planned action for each input, and write nothing.
        progress: Show a progress bar on standard error.

    Returns:
        The run's summary. `summary.problems` lists the inputs that failed or are incomplete, and
        `summary.stopped` describes an error that stopped the job. Neither raises an exception.

    Raises:
        UsageError: The arguments, settings, credentials or output are invalid, or memory is
            insufficient. No work was started.
        KeyboardInterrupt: Ctrl-C or SIGTERM stopped the job. Committed shards are kept.

    Example:
        >>> import uvos_stream as uvos
        >>> summary = uvos.segment("clip.mp4", "fast-masks", preset="fast", fps=1, end=3)
        >>> summary.frames, summary.problems
        (3, [])
    """
    start_time = time.monotonic()
    frame_options = {"fps": fps, "start": start, "end": end}
    job_settings = JobSettings.from_options(
        config, settings, model=model, preset=preset, find=find, gpus=gpus, **frame_options
    )
    check_backend(job_settings.crf)
    validate_text_prompts(job_settings.find)
    model_file = find_model(job_settings.model)
    summary = Summary(normalise_uri(out), dry_run=dry_run)
    is_list = isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | np.ndarray)
    input_names: Any = inputs if is_list else [inputs]
    is_video = partial(is_planned, summary.out)
    sources = find_inputs(
        input_names, from_list=from_list, root=root, output_directory=out, is_video=is_video
    )
    metadata = build_file_metadata(model_file.weights_hash, job_settings.model_dump(mode="json"))
    mask_settings = job_settings.get_mask_settings(model_file.weights_hash)
    job_record = JobRecord(mask_settings, preset=job_settings.preset, model=job_settings.model)
    output = JobOutput(summary.out, job_record, metadata, overwrite)
    output.validate_table(source.video for source in sources)
    if hints is not None:
        output.hints = prepare_hints(
            read_hints(hints), sources, model_file, job_settings, not dry_run
        )
    if dry_run:
        summary.outcomes = [
            decision_to_outcome(decision) for decision in iter_resume_decisions(output, sources)
        ]
        summary.passed_over = sources.ignored_file_count
        return summary

    from uvos_stream.actors.launch import launch_driver
    from uvos_stream.actors.placement import find_placement

    with find_placement(job_settings, address, sources) as placement:
        prepare_model(model_file, job_settings)
        output.claim_table()
        queue = InputQueue(output, sources, None if root is None else normalise_uri(root), summary)
        with _finalise_summary(queue, sources, start_time):
            if queue.has_work():
                with output.lease.keep_alive():
                    launch_driver(queue, model_file, job_settings, placement, progress)
            if job_settings.find and len(summary.problems) < len(summary.outcomes):
                from uvos_stream.export.selection import find_unmatched_prompts  # Loads DuckDB.

                summary.unmatched_words = find_unmatched_prompts(MaskTable(summary.out))
    return summary


@contextmanager
def _finalise_summary(queue: InputQueue, sources: Inputs, start_time: float) -> Iterator[None]:
    """Record why the `with` block ended in the summary, and write the summary to the table."""
    summary = queue.summary
    is_interrupted = False
    try:
        yield
        queue.delete_stale_failures(sources.uris)
    except KeyboardInterrupt, SystemExit:  # While Ray starts, SIGTERM raises `SystemExit`.
        is_interrupted = True
        summary.stopped = f"Interrupted. {RESUME_MESSAGE}"
    except ReplacedError as error:
        summary.stopped = str(error)
    except StorageError as error:
        summary.stopped = f"Cannot write {error} {RESUME_MESSAGE}"
    except UvosError as error:
        summary.stopped = f"{error} {RESUME_MESSAGE}"
    finally:
        queue.stop_listing()
    summary.passed_over = sources.ignored_file_count
    summary.seconds = round(time.monotonic() - start_time, 2)
    try:
        queue.output.finish_job(summary.to_json().encode())
    except UvosError as error:
        summary.stopped = summary.stopped or f"Cannot store the summary. {error}"
    if is_interrupted:
        raise JobInterrupted(summary)
