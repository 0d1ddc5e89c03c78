"""Validation of hints against their videos, before a job starts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import PurePosixPath

import numpy as np

from uvos_stream.errors import InputError, UsageError
from uvos_stream.hints import MAX_ID, Hint
from uvos_stream.job.hint_file import HintEntry, raise_if_errors
from uvos_stream.job.settings import JobSettings
from uvos_stream.models.file import ModelFile
from uvos_stream.models.load import prepare_sam, require_instance_model
from uvos_stream.storage.uri import normalise_uri
from uvos_stream.video.index import index_video
from uvos_stream.video.reader import VideoReader
from uvos_stream.video.sampling import select_frames
from uvos_stream.video.source import Source

MAX_SUBJECTS = 200


def prepare_hints(
    entries: Sequence[HintEntry],
    sources: Iterable[Source],
    model: ModelFile,
    settings: JobSettings,
    download: bool = True,
) -> dict[str, tuple[Hint, ...]]:
    """Validate `entries` against `sources`, and return the resolved hints by video name.

    Each returned hint has its id and frame assigned. If `entries` is empty, every source maps to an
    empty tuple. If `download` is True, SAM is prepared when a hint requires it. A single
    `UsageError` lists every invalid hint.
    """
    if not entries:
        return dict.fromkeys((source.video for source in sources), ())
    require_instance_model(model, "A hint")
    source_lookup = _SourceLookup(sources)
    entries_by_source = defaultdict(list)
    error_messages = []
    for entry in entries:
        try:
            entries_by_source[source_lookup.find_source(entry.video)].append(entry)
        except LookupError as error:
            error_messages.append(f"{entry.name}: {error}.")
    hints_by_video = {}
    for source, source_entries in entries_by_source.items():
        try:
            hints_by_video[source.video] = _resolve_video_hints(source, source_entries, settings)
        except UsageError as error:
            error_messages += str(error).splitlines()
    raise_if_errors(error_messages)
    if download and any(
        hint.points or hint.not_points or hint.box
        for video_hints in hints_by_video.values()
        for hint in video_hints
    ):
        prepare_sam(settings)
    return hints_by_video


def find_hint_errors(
    hints: Iterable[Hint], reader: VideoReader, settings: JobSettings
) -> list[str]:
    """Return an error message for each of the stored `hints` that is invalid for `reader`.

    The video or its frame sampling may have changed since the hints were stored.
    """
    return [
        error_message
        for hint in hints
        if (error_message := _find_hint_error(hint, reader, settings))
    ]


class _SourceLookup:
    """A lookup of inputs by URI, video name, file name or stem."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self._sources = list(sources)
        self._by_full_name = {
            name: source for source in self._sources for name in (source.uri, source.video)
        }
        self._by_short_name: dict[str, list[Source]] = defaultdict(list)
        for source in self._sources:
            for name in {PurePosixPath(source.uri).name, source.stem}:
                self._by_short_name[name].append(source)

    def find_source(self, video: str | None) -> Source:
        """Return the only input that matches `video`, or raise a `LookupError`."""
        if video is None:
            if len(self._sources) != 1:
                raise LookupError(
                    f"there are {len(self._sources):,} inputs, so each hint needs its `video`, "
                    "in a --hints file"
                )
            return self._sources[0]
        matches = (
            [self._by_full_name[video]]
            if video in self._by_full_name
            else self._by_short_name.get(video, [])
        )
        with suppress(UsageError, KeyError):
            matches = matches or [self._by_full_name[normalise_uri(video)]]
        if len(matches) > 1:
            raise LookupError(
                f"video {video} is ambiguous: it matches {matches[0].video} and "
                f"{matches[1].video}. Use the full name"
            )
        if not matches:
            raise LookupError(f"no input matches video {video}")
        return matches[0]


def _resolve_video_hints(
    source: Source, entries: list[HintEntry], settings: JobSettings
) -> tuple[Hint, ...]:
    """Validate the `entries` of `source`, and return their hints with ids and frames assigned.

    If no entry targets a subject, as with `automatic` alone, return an empty tuple, which clears
    the video's stored hints.
    """
    subject_entries = [entry for entry in entries if entry.hint.targets_subject]
    if not subject_entries:
        return ()
    try:
        index = index_video(source := source.pin_size())
        sampled_frames = select_frames(index, settings.fps, settings.start, settings.end)
        with VideoReader(source, index, sampled_frames, settings.decode) as reader:
            hints = []
            error_messages = []
            for entry, subject_id in zip(
                subject_entries,
                _iter_subject_ids([entry.hint for entry in subject_entries]),
                strict=True,
            ):
                try:
                    resolved_fields = {
                        "id": subject_id,
                        "frame": _resolve_frame(entry, reader),
                        "automatic": None,
                    }
                    hints.append(hint := entry.hint.model_copy(update=resolved_fields))
                    error_message = _find_hint_error(hint, reader, settings)
                except LookupError as error:
                    error_message = str(error)
                error_messages += (
                    [f"{entry.name}: in {source.video}, {error_message}."] if error_message else []
                )
    except InputError as error:
        raise UsageError(f"{subject_entries[0].name}: cannot open its video. {error}") from error
    selected_ids = {entry.hint.id for entry in subject_entries if entry.hint.has_selection}
    error_messages += [
        f"{entry.name}: no hint selects an object for id {entry.hint.id}. Add points or a box."
        for entry in subject_entries
        if entry.hint.id and entry.hint.id not in selected_ids
    ]
    if len({hint.id for hint in hints}) > MAX_SUBJECTS:
        error_messages.append(
            f"{source.video} has hints for over {MAX_SUBJECTS} subjects, the limit."
        )
    # With text prompts, automatic subjects are kept unless an entry sets `automatic` to false.
    automatic_flags = {entry.hint.automatic for entry in entries}
    keeps_automatic = True in automatic_flags or (
        bool(settings.find) and False not in automatic_flags
    )
    removed_ids = {hint.id for hint in hints if hint.remove}
    if hints and not keeps_automatic and {hint.id for hint in hints} == removed_ids:
        error_messages.append(
            f"The hints of {source.video} only remove subjects, so none would remain. To keep the "
            'other automatic subjects, add an entry with "automatic": true.'
        )
    raise_if_errors(error_messages)
    return (*hints, *[Hint(automatic=True)] * keeps_automatic)


def _iter_subject_ids(hints: list[Hint]) -> Iterator[int]:
    """Yield an id for each of `hints`: its explicit id, or else the lowest unused id.

    A removal hint without an id gets the highest unused id instead.
    """
    explicit_ids = {hint.id for hint in hints}
    ascending_ids = (subject_id for subject_id in count(1) if subject_id not in explicit_ids)
    descending_ids = (
        subject_id for subject_id in count(MAX_ID, -1) if subject_id not in explicit_ids
    )
    return (hint.id or next(descending_ids if hint.remove else ascending_ids) for hint in hints)


def _resolve_frame(entry: HintEntry, reader: VideoReader) -> int | None:
    """Return the frame number that `entry` applies to, or None if it has no spatial prompt.

    `time_s` resolves to the nearest sampled frame. The default is the first sampled frame.
    """
    hint = entry.hint
    times_s = reader.index.times_s[reader.sampled_frames]
    if not (hint.has_selection or hint.not_points):
        return None
    if hint.frame is not None:
        return hint.frame
    if not len(times_s):
        raise LookupError("--fps, --start and --end select no frame")
    if entry.time_s is None:
        return int(reader.sampled_frames[0])
    if (
        not times_s[0] - 1 / reader.frame_rate
        <= entry.time_s
        <= times_s[-1] + 1.001 / reader.frame_rate
    ):
        raise LookupError(f"the frames to segment are from {times_s[0]:.2f} to {times_s[-1]:.2f} s")
    return int(reader.sampled_frames[np.abs(times_s - entry.time_s).argmin()])


def _find_hint_error(hint: Hint, reader: VideoReader, settings: JobSettings) -> str | None:
    """Return a message if `hint` is invalid for its frame in `reader`, or else None."""
    if hint.frame is None:
        return None
    if hint.frame >= len(reader.index):
        return f"there is no frame {hint.frame}: the last is {len(reader.index) - 1}"
    position = int(reader.sampled_frames.searchsorted(hint.frame))
    if reader.sampled_frames[position : position + 1].tolist() != [hint.frame]:
        neighbours = " and ".join(
            map(str, reader.sampled_frames[max(position - 1, 0) : position + 1])
        )
        suggestion = f"; nearest sampled frames: {neighbours}" if neighbours else ""
        return f"frame {hint.frame} is not selected by --fps, --start and --end{suggestion}"
    if not (frame := next(reader.iter_frames(position, position + 1), None)):
        return f"frame {hint.frame} does not decode"
    return hint.find_frame_error(frame.info.width, frame.info.height, settings.roi)
