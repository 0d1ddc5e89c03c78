"""Validation of an export's output paths, and atomic writes to them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import av

from uvos_stream.errors import UsageError, UvosError
from uvos_stream.masks.reader import MaskTable
from uvos_stream.storage.disk import replace_atomically
from uvos_stream.storage.uri import is_bucket, normalise_uri


def to_local_path(destination: str | Path) -> Path:
    """Return `destination` as a local path, or raise `UsageError` if it is a bucket URI."""
    location = normalise_uri(destination)
    if is_bucket(location):
        raise UsageError(f"Cannot export to {location}. Export to a disk, and upload the result.")
    return Path(location)


def validate_output_paths(
    destination: Path,
    output_paths: Iterable[Path],
    table: MaskTable,
    overwrite: bool,
    background: str | None,
) -> None:
    """Raise `UsageError` if one of `output_paths` is unwritable, or writing it would lose data.

    Call it before any file is written. `destination` is the value of `--to`. The inputs of `table`
    and the `background` file are protected even if `overwrite` is set.
    """
    table_path = Path(table.uri).resolve()
    input_paths = {Path(record.uri).resolve() for record in table.records.values()}
    unplanned_paths = {
        Path(record.uri).resolve() for record in table.records.values() if not record.plan
    }
    if table.root:
        input_paths |= {
            Path(table.root, record.video).resolve() for record in table.records.values()
        }
        input_paths |= {Path(table.root, path.name).resolve() for path in input_paths}
    if background:
        input_paths.add(Path(background).expanduser().resolve())
    resolved_directories: dict[Path, Path] = {}
    for path in output_paths:
        if path.parent not in resolved_directories:
            resolved_directories[path.parent] = _resolve_output_directory(
                path.parent, None if path == destination else destination
            )
        real_path = resolved_directories[path.parent] / path.name
        if _is_table_data_path(real_path, table_path):
            raise UsageError(
                f"{path} is inside the mask table, where readers would parse it as a data file. "
                "Choose another --to."
            )
        is_in_frame_directory = (
            path != destination
            and real_path.parent in input_paths
            and real_path.parent not in unplanned_paths
        )
        if real_path in input_paths or is_in_frame_directory:
            raise UsageError(f"{path} would replace or change an input. Choose another --to.")
        if path.is_dir():
            raise UsageError(f"{path} is a directory, but the export must write a file there.")
        if not overwrite and os.path.lexists(path):
            raise UsageError(f"{path} exists. Choose another --to, or add --overwrite.")


def _is_table_data_path(path: Path, table_path: Path) -> bool:
    """Return True if `path` is below `table_path`, outside the entries that readers ignore."""
    if table_path not in path.parents:
        return False
    return not path.relative_to(table_path).parts[0].startswith(("_", "."))


def _resolve_output_directory(directory: Path, required_root: Path | None) -> Path:
    """Return the real path of `directory`, which need not exist yet.

    Raise `UsageError` if it is not writable, or if it resolves to a path outside `required_root`.
    """
    real_path = directory.resolve()
    if required_root and not real_path.is_relative_to(required_root.resolve()):
        raise UsageError(
            f"{directory} is a symlink to a path outside {required_root}. Choose another --to."
        )
    existing_path = next(path for path in (real_path, *real_path.parents) if os.path.lexists(path))
    if not (existing_path.is_dir() and os.access(existing_path, os.W_OK | os.X_OK)):
        raise UsageError(
            f"Cannot write to {directory}: {existing_path} is not a writable directory."
        )
    return real_path


@contextmanager
def write_atomically(output_path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `output_path` if the block succeeds.

    OS and FFmpeg errors are re-raised as a `UvosError` that names `output_path`.
    """
    try:
        with replace_atomically(output_path) as temporary_path:
            yield temporary_path
    except (OSError, av.FFmpegError) as error:
        raise UvosError(f"Cannot write {output_path}: {error.strerror or error}.") from error
