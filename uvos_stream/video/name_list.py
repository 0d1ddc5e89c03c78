"""Parsing of the `--from-list` file, in the formats of shells, editors and spreadsheets."""

import csv
import io
import re
import sys
import unicodedata
from functools import lru_cache
from pathlib import Path

from uvos_stream.errors import UsageError
from uvos_stream.parsing.text import decode_text, read_file, read_stream
from uvos_stream.storage.store import StorageError
from uvos_stream.storage.uri import normalise_uri
from uvos_stream.video.name_table import (
    INPUT_HEADING_PATTERN,
    ExistsPredicate,
    is_media,
    read_input_column,
)

MAX_BYTES = 256 * 2**20
MAX_LINE_LENGTH = 100_000  # Under the csv module's field size limit.
MAX_NAME_LENGTH = 4096  # Linux's PATH_MAX
_DELIMITERS = "\t;,"
_SEPARATOR_LINE_PATTERN = re.compile(r'"?sep=([^\w"])"?[,;\t]*', re.IGNORECASE)
_QUOTED_NAME_PATTERN = re.compile(r"""(?:file\s+)?(?:"(.*?)"|'(.*?)'|“(.*?)”),?(?:\s+#.*)?""")
_COMMENT_PATTERN = re.compile(r"(?<!\s)\s++#\s.*")
_UTF16_WITHOUT_BOM_PATTERN = re.compile(r"\0(?:[^\0]\0){3}")


def read_names(location: str | Path, path_exists: ExistsPredicate) -> list[str]:
    """Return the input names in the list at `location`, or on standard input if it is `-`.

    A line for which `path_exists` returns True is used verbatim.

    >>> import os
    >>> _ = Path("list.csv").write_text("id,path\\n1,a.mp4\\n2,b c.mp4")
    >>> read_names("list.csv", os.path.exists)
    ['a.mp4', 'b c.mp4']
    """
    description = f"The list {location}"
    lines = _read_lines(location, description)
    path_exists = lru_cache(1024)(path_exists)
    delimiters = _DELIMITERS
    if lines and (
        separator_match := _SEPARATOR_LINE_PATTERN.fullmatch(lines[0])
    ):  # Excel's `sep=;`
        delimiters = separator_match[1]
        lines[0] = ""
    names = read_input_column(lines, delimiters, path_exists, description)
    if names is None:
        names = _parse_plain_list(lines, path_exists)
    for name in names:
        if len(name) > MAX_NAME_LENGTH:
            raise UsageError(
                f"{description} has a name of {len(name):,} characters, which starts with "
                f"{name[:20]!r}. The limit is {MAX_NAME_LENGTH:,}."
            )
    return [_match_unicode_form(name, path_exists) for name in names]


def _read_lines(location: str | Path, description: str) -> list[str]:
    """Return all lines at `location`. Blank lines are kept, to preserve line numbers."""
    try:
        if location == "-":
            data = read_stream(sys.stdin.buffer, MAX_BYTES, description)
        else:
            data = read_file(normalise_uri(location), MAX_BYTES)
    except StorageError as error:
        raise UsageError(f"Cannot read the list {error}") from error
    text = decode_text(data, description)
    # Splitting UTF-16 at NUL would produce single-character inputs, such as "/" and ".".
    if _UTF16_WITHOUT_BOM_PATTERN.search(text):
        raise UsageError(f"{description} is not UTF-8 text. Save it as UTF-8.")
    # `find -print0` ends each name with NUL. Concatenated files have a BOM each.
    stream = io.StringIO(text.replace("\0", "\n"), newline=None)
    lines = [line.strip("\n \ufeff") for line in stream]
    for line_number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_LENGTH:
            raise UsageError(
                f"{description}, line {line_number}: it has {len(line):,} characters, and the "
                f"limit is {MAX_LINE_LENGTH:,}. Put each input on its own line."
            )
    return lines


def _parse_plain_list(lines: list[str], path_exists: ExistsPredicate) -> list[str]:
    lines = [
        line for line in map(str.strip, lines) if line and (line[0] != "#" or path_exists(line))
    ]
    if (
        lines
        and INPUT_HEADING_PATTERN.fullmatch(lines[0].strip("\"'"))
        and not path_exists(lines[0])
    ):
        lines = lines[1:]
    return [
        line if (name := _parse_line(line)) != line and path_exists(line) else name
        for line in lines
    ]


def _parse_line(line: str) -> str:
    """Return the input name in `line`, without quotes, a trailing comment or further columns."""
    for delimiter in filter(line.__contains__, _DELIMITERS):
        if is_media(first_cell := next(csv.reader([line], delimiter=delimiter))[0].strip()):
            return first_cell
    if len(line) <= MAX_NAME_LENGTH and (quoted_match := _QUOTED_NAME_PATTERN.fullmatch(line)):
        return (quoted_match[1] or quoted_match[2] or quoted_match[3] or line).replace("'\\''", "'")
    return line if is_media(line) else _COMMENT_PATTERN.sub("", line)


def _match_unicode_form(name: str, path_exists: ExistsPredicate) -> str:
    """Return the normalisation form of `name` that exists. macOS writes accents as NFD."""
    if name.isascii():
        return name
    forms = dict.fromkeys([name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))])
    return next(filter(path_exists, forms), name) if len(forms) > 1 else name
