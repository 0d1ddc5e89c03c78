"""Parsing of hints from a JSON file, a Python list, or the `--point` and `--box` options."""

import io
import math
import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, ValidationError

from uvos_stream.config import Seconds, Section, format_validation_error
from uvos_stream.errors import InputError, UsageError
from uvos_stream.hints import Hint, Rle
from uvos_stream.labels.mask_file import read_foreground
from uvos_stream.parsing.duration import parse_seconds
from uvos_stream.parsing.json_text import exceeds_value_count, parse_json
from uvos_stream.parsing.text import decode_text, read_file
from uvos_stream.storage.store import StorageError
from uvos_stream.storage.uri import is_bucket, join_uri, normalise_uri

MAX_FILE_BYTES = 64 * 2**20
MAX_HINTS = 100_000
MAX_JSON_VALUES = 4_000_000
MAX_MASK_BYTES = 256 * 2**20
_ALLOWED_KEYS = ("video", "time_s", *Hint.model_fields)


@dataclass(frozen=True)
class HintEntry:
    """A parsed hint that has not been validated against its video yet."""

    name: str
    """The origin of the entry, such as `Hint 2 of hints.json`, for error messages."""
    hint: Hint
    video: str | None = None
    time_s: float | None = None


class _Timestamp(Section):
    time_s: Seconds | None = Field(ge=0)


HintSource = str | Path | Sequence[Mapping[str, Any] | HintEntry]


def read_hints(source: HintSource) -> list[HintEntry]:
    """Parse `source`, a JSON file or a sequence of mappings, and return its entries.

    A single `UsageError` lists every invalid entry.
    """
    base_directory = normalise_uri(".")
    origin = ""
    raw_entries = source
    if isinstance(source, str | os.PathLike):
        uri = normalise_uri(source)
        base_directory = uri.rpartition("/")[0]
        origin = f" of {source}"
        raw_entries = _read_json(uri)
    if not isinstance(raw_entries, list | tuple):
        raise UsageError(f'The hints{origin} must be a list, as [{{"points": [[412, 230]]}}].')
    if len(raw_entries) > MAX_HINTS:
        raise UsageError(f"There are {len(raw_entries):,} hints, and the limit is {MAX_HINTS:,}.")
    entries = []
    error_messages = []
    for entry_number, raw_entry in enumerate(raw_entries, 1):
        try:
            name = f"Hint {entry_number}{origin}"
            entries.append(
                raw_entry
                if isinstance(raw_entry, HintEntry)
                else _parse_entry(raw_entry, name, base_directory)
            )
        except UsageError as error:
            error_messages.append(str(error))
    raise_if_errors(error_messages)
    return entries


def parse_hint_options(points: Iterable[str], boxes: Iterable[str]) -> list[HintEntry]:
    """Return one entry for each `--point` value in `points` and each `--box` value in `boxes`.

    >>> [entry] = parse_hint_options(["412, 230@1.5"], [])
    >>> entry.hint.points, entry.time_s
    (((412.0, 230.0),), 1.5)
    """
    entries = []
    for option, syntax, texts in (("--point", "X,Y", points), ("--box", "X,Y,W,H", boxes)):
        for text in texts:
            coordinate_text, separator, time_text = text.partition("@")
            try:
                coordinates = [float(part) for part in coordinate_text.split(",")]
                time_s = parse_seconds(time_text) if separator else None
            except ValueError:
                coordinates = []
            if len(coordinates) != len(syntax.split(",")) or not 0 <= (time_s or 0) < math.inf:
                raise UsageError(
                    f"{option} takes {syntax} in pixels, or {syntax}@SECONDS, not {text!r}."
                )
            fields = {"points": [coordinates]} if option == "--point" else {"box": coordinates}
            name = f"{option} {text}"
            entries.append(HintEntry(name, Hint.from_fields(fields, name), None, time_s))
    return entries


def raise_if_errors(error_messages: Sequence[str], max_count: int = 20) -> None:
    """Raise a `UsageError` that lists up to `max_count` of `error_messages`, if there are any."""
    if error_messages:
        overflow_lines = (
            [f"And {len(error_messages) - max_count:,} more."]
            if len(error_messages) > max_count
            else []
        )
        raise UsageError("\n".join([*error_messages[:max_count], *overflow_lines]))


def _read_json(uri: str) -> Any:
    try:
        text = decode_text(read_file(uri, MAX_FILE_BYTES), uri)
    except StorageError as error:
        raise UsageError(f"Cannot read the hints {error}") from error
    if exceeds_value_count(text, MAX_JSON_VALUES):
        raise UsageError(
            f"{uri} is over the limit of {MAX_HINTS:,} hints, with {MAX_JSON_VALUES:,} keys and "
            "values in total."
        )
    try:
        return parse_json(text)
    except ValueError as error:
        raise UsageError(f"{uri} is not valid JSON: {error}.") from error


def _parse_entry(raw_entry: Any, name: str, base_directory: str) -> HintEntry:
    if not isinstance(raw_entry, Mapping):
        raise UsageError(f'{name} must be an object, as {{"points": [[412, 230]]}}.')
    fields = {key: value for key, value in raw_entry.items() if value is not None}
    for key in fields:
        if key not in _ALLOWED_KEYS:
            raise UsageError(
                f"{name}: unknown key {reprlib.repr(key)}. "
                f"The keys are: {', '.join(_ALLOWED_KEYS)}."
            )
    video, time_s, mask = (fields.pop(key, None) for key in ("video", "time_s", "mask"))
    if not isinstance(video, str | os.PathLike | None):
        raise UsageError(f"{name}: video must be a string or a path.")
    try:
        time_s = _Timestamp(time_s=time_s).time_s
    except ValidationError as error:
        raise UsageError(f"{name}: {format_validation_error(error)}.") from error
    if time_s is not None and "frame" in fields:
        raise UsageError(f"{name}: set frame or time_s, but not both.")
    if mask is not None:
        fields["mask"] = _read_mask(mask, name, base_directory)
    return HintEntry(
        name, Hint.from_fields(fields, name), None if video is None else str(video), time_s
    )


def _read_mask(mask: Any, name: str, base_directory: str) -> Rle | Mapping[str, Any]:
    """Convert `mask`, an (H, W) array or an image path relative to `base_directory`, to RLE.

    An RLE mapping is returned unchanged. `name` identifies the entry in error messages.
    """
    if isinstance(mask, np.ndarray) and mask.ndim == 2:
        return Rle.from_mask(mask != 0)
    if isinstance(mask, Mapping):
        if mask.keys() != Rle.model_fields.keys():
            raise UsageError(f"{name}: an RLE mask has the keys size and counts, and no others.")
        return mask
    if not isinstance(mask, str | os.PathLike):
        raise UsageError(f"{name}: mask must be the path of an image.")
    path = os.fspath(mask)
    is_absolute = is_bucket(path) or path.startswith(("/", "~"))
    try:
        uri = normalise_uri(path if is_absolute else join_uri(base_directory, path))
        return Rle.from_mask(read_foreground(io.BytesIO(read_file(uri, MAX_MASK_BYTES)), uri))
    except StorageError as error:
        raise UsageError(f"{name}: cannot read its mask {error}") from error
    except (InputError, UnicodeError, UsageError) as error:
        raise UsageError(f"{name}: {error}") from error
