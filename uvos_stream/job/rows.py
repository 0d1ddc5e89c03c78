"""In-process segmentation of a single video."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from uvos_stream.crf.postprocess import check_backend
from uvos_stream.errors import InputError
from uvos_stream.job.decode_stage import open_video
from uvos_stream.job.hint_checks import prepare_hints
from uvos_stream.job.hint_file import HintSource, read_hints
from uvos_stream.job.in_process import InProcessPipeline
from uvos_stream.job.settings import JobSettings
from uvos_stream.masks.row import MaskRow
from uvos_stream.models.file import find_model
from uvos_stream.models.part_prompts import validate_text_prompts
from uvos_stream.video.inputs import find_source


def iter_rows(
    video: str | Path,
    *,
    model: str | Path | None = None,
    preset: str | None = None,
    fps: float | None = None,
    start: float | None = None,
    end: float | None = None,
    find: str | Sequence[str] | None = None,
    hints: HintSource | None = None,
    config: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    threads: int | None = None,
) -> Iterator[MaskRow]:
    """Segment one video in the current process, and return an iterator over its rows.

    The rows are those that `segment` would write, in frame order. Ray is not started and no table
    is written. The call validates its arguments, opens the video and loads the model; frames are
    segmented as the iterator advances.

    Args:
        video: The path or bucket URI of a video, a frame directory or a still image.
        model: `"rgbl"` (the default), `"manet"` or the path of a model file.
        preset: `"fast"`, `"balanced"` (the default) or `"best"`.
        fps: Sample the first frame at or after each multiple of `1 / fps` seconds. By default,
            every frame is sampled.
        start: Sample frames whose `time_s` is at least this many seconds.
        end: Sample frames whose `time_s` is less than this many seconds.
        find: Text prompts, as a sequence or a comma-separated string. The objects that match them
            become the subjects.
        hints: The path of a JSON hints file, or a list of hint mappings. A hint's `mask` may be an
            array of shape (height, width) that is nonzero on the subject.
        config: The path of a YAML settings file.
        settings: Overrides by dotted key, such as `{"crf.backend": "none"}`. They take precedence
            over `config`, and the named arguments take precedence over both.
        threads: The number of inference threads. The default is one per CPU core.

    Returns:
        An iterator with one `MaskRow` per sampled frame. `row.mask()` decodes the union of the
        row's subjects as a bool array of shape (height, width).

    Raises:
        UsageError: A setting, a text prompt, a hint or the model is invalid.
        InputError: The video cannot be opened. For a damaged video, the iterator raises it after
            yielding the rows of the frames that decode.

    Example:
        >>> import uvos_stream as uvos
        >>> for row in uvos.iter_rows("clip.mp4", fps=1, end=2):
        ...     print(row.frame, row.time_s, row.mask().shape)
        0 0.0 (720, 1280)
        20 1.0 (720, 1280)
    """
    job_settings = JobSettings.from_options(
        config, settings, model=model, preset=preset, fps=fps, start=start, end=end, find=find
    )
    check_backend(job_settings.crf)
    validate_text_prompts(job_settings.find)
    model_file = find_model(job_settings.model)
    source = find_source(video)
    hints_by_video = (
        prepare_hints(read_hints(hints), [source], model_file, job_settings) if hints else {}
    )
    indexed_video = open_video(
        source,
        model_file,
        job_settings,
        hints_by_video.get(source.video, ()),
        with_fingerprint=False,
    )
    pipeline = InProcessPipeline(indexed_video, model_file, job_settings, threads)

    def iter_mask_rows() -> Iterator[MaskRow]:
        for joined_rows in pipeline.iter_joined_rows():
            yield from map(MaskRow.from_dict, joined_rows.rows.to_pylist())
        if pipeline.damage:
            raise InputError(pipeline.damage)

    return iter_mask_rows()
