"""Detection of the input column in a `--from-list` file that is a CSV or TSV table."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from uvos_stream.errors import UsageError
from uvos_stream.video.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES, get_suffix

ExistsPredicate = Callable[[str], bool]
INPUT_HEADING_PATTERN = re.compile(
    r"(?:(?:full|input|source|video|clip|image|file|s3)[ _-]?){0,3}"
    r"(?:path|uri|url|location|key|file|video|clip|input|source|image|name)s?",
    re.IGNORECASE,
)
_PATH_HEADING_PATTERN = re.compile(r"path|ur[il]|full", re.IGNORECASE)
_GENERIC_HEADING_PATTERN = re.compile(r"(?:location|key|source|name)s?", re.IGNORECASE)
"""Headings that often label a column of descriptions, not of paths."""
_PATH_SYNTAX_PATTERN = re.compile(r"[/*]")
_COMMENT_LINE_PATTERN = re.compile(r"#+(?: |$)")
_MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES
_SAMPLE_ROW_COUNT = 50
_SAMPLE_COLUMN_COUNT = 256
_EXISTENCE_CHECK_COUNT = 5  # Per column. In a bucket, each check is a request.


@dataclass(frozen=True)
class _Column:
    index: int
    heading: str
    cells: list[str]
    """The non-empty cells of the sampled rows."""

    @property
    def has_media(self) -> bool:
        return any(map(is_media, self.cells))

    @property
    def has_video(self) -> bool:
        return any(get_suffix(cell) in VIDEO_SUFFIXES for cell in self.cells)

    def has_existing_path(self, path_exists: ExistsPredicate) -> bool:
        return any(map(path_exists, self.cells[:_EXISTENCE_CHECK_COUNT]))

    def has_input_heading(self, path_exists: ExistsPredicate) -> bool:
        """Return True if the heading denotes inputs, and the cells can be paths."""
        if not INPUT_HEADING_PATTERN.fullmatch(self.heading):
            return False
        if self.has_media or (self.cells and _PATH_HEADING_PATTERN.search(self.heading)):
            return True
        if _GENERIC_HEADING_PATTERN.fullmatch(self.heading):
            return False
        return any(map(_PATH_SYNTAX_PATTERN.search, self.cells)) or self.has_existing_path(
            path_exists
        )


@dataclass(frozen=True)
class _TableLayout:
    delimiter: str
    header: list[str]
    """The header cells. Empty if the table has no header."""
    first_line_index: int
    """The index of the table's first line. Any earlier lines are titles."""
    column_index: int


def read_input_column(
    lines: list[str], delimiters: str, path_exists: ExistsPredicate, description: str
) -> list[str] | None:
    """Return the input names in the table `lines`, or None if `lines` are a plain list.

    `description` prefixes the message of the `UsageError` for a malformed or ambiguous table.
    """
    sampled_lines = list(islice(filter(_is_content, lines), _SAMPLE_ROW_COUNT))
    lines_by_delimiter = {
        delimiter: [line for line in sampled_lines if delimiter in line.partition(" # ")[0]]
        for delimiter in delimiters
    }
    try:
        for delimiter, matching_lines in sorted(
            lines_by_delimiter.items(), key=lambda item: -len(item[1])
        ):
            if not matching_lines or any(map(path_exists, matching_lines[:_EXISTENCE_CHECK_COUNT])):
                continue
            if layout := _detect_layout(lines, delimiter, path_exists):
                return list(_iter_inputs(lines, layout, path_exists))
    except ValueError as error:
        raise UsageError(f"{description}: {error}.") from error
    return None


def is_media(name: str) -> bool:
    return get_suffix(name) in _MEDIA_SUFFIXES


def _is_content(line: str) -> bool:
    return bool(line.strip()) and not _COMMENT_LINE_PATTERN.match(line)


def _detect_layout(
    lines: list[str], delimiter: str, path_exists: ExistsPredicate
) -> _TableLayout | None:
    """Return the layout inferred from the first rows of `lines`, or None if it is not a table."""
    sampled_rows = islice(_iter_rows(lines, delimiter, strict=False), _SAMPLE_ROW_COUNT)
    rows = {index: row[:_SAMPLE_COLUMN_COUNT] for index, row in sampled_rows}
    if not rows:
        return None
    header_index = _find_header(rows, path_exists)
    header = [] if header_index is None else rows[header_index]
    first_line_index = header_index or 0
    body_rows = [row for index, row in rows.items() if index >= first_line_index and row != header]
    uncommented_rows = [row for row in body_rows if not row[0].startswith("#")] or body_rows
    if not header and not all(len(row) > 1 for row in uncommented_rows):
        return None
    columns = [
        _Column(
            index,
            _get_cell(header, index).strip("'"),
            [cell for row in body_rows if (cell := _get_cell(row, index))],
        )
        for index in range(max(map(len, [header, *body_rows])))
    ]
    column = _select_column(columns, path_exists)
    # Without a known heading, the delimiter may be part of a missing file's name or of a glob.
    is_confirmed = (
        INPUT_HEADING_PATTERN.fullmatch(column.heading)
        or (column.has_media and (header or column.index == 0))
        or column.has_existing_path(path_exists)
    )
    return _TableLayout(delimiter, header, first_line_index, column.index) if is_confirmed else None


def _find_header(rows: dict[int, list[str]], path_exists: ExistsPredicate) -> int | None:
    """Return the line index of the header in `rows`, or None. Any earlier lines are titles."""
    media_rows = {index: row for index, row in rows.items() if any(map(is_media, row))}
    first_media_index = min(media_rows, default=max(rows) + 1)
    candidates = [index for index in rows if index < first_media_index and len(rows[index]) > 1]

    def count_cells(index: int) -> int:
        return sum(map(bool, rows[index]))

    def has_known_heading(index: int) -> bool:
        is_title = media_rows and not any(rows[index][1:]) and count_cells(candidates[-1]) > 1
        return not is_title and any(
            INPUT_HEADING_PATTERN.fullmatch(cell.strip("'")) for cell in rows[index]
        )

    def has_existing_cell(index: int) -> bool:
        return any(map(path_exists, filter(None, rows[index])))

    known_heading_indices = list(filter(has_known_heading, candidates))
    if (
        known_heading_indices
        and known_heading_indices[0] == min(rows)
        and count_cells(known_heading_indices[0]) == len(rows[known_heading_indices[0]])
    ):
        return known_heading_indices[0]
    # Otherwise a row of directories could be misclassified as a title or header and dropped.
    header_index = max(known_heading_indices or candidates, key=count_cells, default=None)
    if header_index is None or not (known_heading_indices or media_rows):
        return None
    if not known_heading_indices and any(map(_PATH_SYNTAX_PATTERN.search, rows[header_index])):
        return None
    title_indices = [index for index in rows if index < header_index]
    is_widest = all(count_cells(index) < count_cells(header_index) for index in title_indices)
    if any(map(has_existing_cell, title_indices)):
        return None
    if known_heading_indices and is_widest:
        return header_index
    return header_index if media_rows and not has_existing_cell(header_index) else None


def _select_column(columns: list[_Column], path_exists: ExistsPredicate) -> _Column:
    """Return the input column among `columns`. Raise `ValueError` if it is ambiguous."""
    criteria: list[Callable[[_Column], object]] = [
        lambda column: column.has_input_heading(path_exists),
        lambda column: column.has_video,
        lambda column: column.has_existing_path(path_exists),
        lambda column: _PATH_HEADING_PATTERN.search(column.heading),
        lambda column: column.has_media,
        lambda column: INPUT_HEADING_PATTERN.fullmatch(column.heading),
        lambda column: not _GENERIC_HEADING_PATTERN.fullmatch(column.heading),
        lambda column: column.heading.lower() == "path",
    ]
    for criterion in criteria:
        if len(columns) > 1:
            columns = list(filter(criterion, columns)) or columns
    first_column, *other_columns = columns
    conflicting_column = next(
        (column for column in other_columns if column.cells != first_column.cells), None
    )
    if conflicting_column and first_column.has_media:
        if INPUT_HEADING_PATTERN.fullmatch(first_column.heading):
            raise ValueError(
                f"the columns {first_column.heading!r} and {conflicting_column.heading!r} "
                "both contain inputs. Rename the one to read to `path`"
            )
        if not first_column.heading and len(first_column.cells) == 1:
            raise ValueError("its only row has several inputs. Put each on its own line")
    return first_column


def _iter_inputs(
    lines: list[str], layout: _TableLayout, path_exists: ExistsPredicate
) -> Iterator[str]:
    for index, row in _iter_rows(lines, layout.delimiter, layout.first_line_index):
        line_number = index + 1
        name = _get_cell(row, layout.column_index)
        if row[:_SAMPLE_COLUMN_COUNT] == layout.header:  # Concatenated files repeat the header.
            continue
        if row[0].startswith("#"):
            # It is a value such as "#1" only if the rest of the row is data.
            is_data = layout.column_index > 0 and (len(row) == len(layout.header) or is_media(name))
            if not (is_data or (name and path_exists(name))):
                continue
        if "\n" in name:
            raise ValueError(f"line {line_number} has a line break inside its quoted input")
        if name:
            yield name
        elif len(row) != len(layout.header) and any(map(is_media, row)):
            raise ValueError(f"line {line_number} has no input in column {layout.column_index + 1}")


def _iter_rows(
    lines: list[str], delimiter: str, start_index: int = 0, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yield each non-empty row from `start_index` on, with the index of its first line.

    Without `strict`, an unclosed quote absorbs the rows that follow it.
    """
    padded_quote_pattern = re.compile(f'" +(?={re.escape(delimiter)})')
    body_lines = (
        padded_quote_pattern.sub('"', line) + "\n" if _is_content(line) else "\n"
        for line in islice(lines, start_index, None)
    )
    reader = csv.reader(body_lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    index = start_index
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield index, cells
            index = start_index + reader.line_num
    except csv.Error as error:
        raise ValueError(f"line {index + 1} has an unmatched quote ({error})") from error


def _get_cell(row: list[str], index: int) -> str:
    return row[index] if index < len(row) else ""
