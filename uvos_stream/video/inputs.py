"""Expansion of files, directories, globs, bucket prefixes and input lists into sources."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from uvos_stream.errors import UsageError
from uvos_stream.storage import files
from uvos_stream.storage.ranged_file import RangedFile
from uvos_stream.storage.store import NOT_FOUND_MESSAGE, FileInfo, OutageError, StorageError
from uvos_stream.storage.uri import (
    get_relative_path,
    is_bucket,
    join_uri,
    normalise_uri,
    split_bucket_uri,
)
from uvos_stream.video.glob_pattern import GlobPattern, is_literal
from uvos_stream.video.image_series import find_longest_series, parse_name_numbers
from uvos_stream.video.name_list import read_names
from uvos_stream.video.signature import is_animated
from uvos_stream.video.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Source, get_suffix

_THUMBNAIL_PATH_PATTERN = re.compile(r"thumb|thmb|preview|poster", re.IGNORECASE)
_HIDDEN_PATH_PATTERN = re.compile(r"(^|/)(\.|(_uvos|__MACOSX|@eaDir|\$RECYCLE\.BIN)(/|$))")


def find_inputs(
    inputs: Iterable[str | Path],
    *,
    from_list: str | Path | None = None,
    root: str | Path | None = None,
    output_directory: str | Path | None = None,
    is_video: Callable[[str], bool] = lambda video: False,
) -> Inputs:
    """Validate the input names, and return an iterable that lists their sources lazily.

    A name that is missing or contains no video yields a source with an `error_message`.

    Args:
        inputs: Files, directories, globs or bucket prefixes.
        from_list: A file with one further input name per line.
        root: The directory that each source's `video` value is relative to.
        output_directory: A directory to ignore if it lies inside an input.
        is_video: Called with the `video` value of a directory of numbered images. If it returns
            True, the directory is one video even if its images are unrelated.

    Raises:
        UsageError: If there is no input, or a name or the list is invalid.

    Example:
        >>> [source.video for source in find_inputs(["clip*.mp4"], root=".")]
        ['clip.mp4']
    """
    root_uri = None if root is None else normalise_uri(root)
    listed_names = (
        read_names(from_list, lambda name: _is_existing_path(name, root_uri)) if from_list else []
    )
    names = [*map(_to_path_string, inputs), *listed_names]
    uris = list(dict.fromkeys(_resolve_name(name, root_uri) for name in names))
    if from_list and not uris:
        raise UsageError(f"The list {from_list} has no inputs.")
    if not uris:
        raise UsageError("There is no input. Pass a video, a directory, a glob or a bucket prefix.")
    for uri in {
        (uri[:2], split_bucket_uri(uri)[0]): uri for uri in uris if is_bucket(uri)
    }.values():
        files.check_bucket(GlobPattern.from_uri(uri).base_directory)
    possible_header_uri = (
        _resolve_name(listed_names[0], root_uri)
        if listed_names and not re.search(r"[./]", listed_names[0])
        else None
    )
    return Inputs(
        uris,
        root_uri,
        None if output_directory is None else normalise_uri(output_directory),
        is_video,
        possible_header_uri,
    )


def find_source(location: str | Path, root: str | Path | None = None) -> Source:
    """Return the single video or frame directory at `location`, such as a table's `video` value.

    A relative `location` is resolved against `root`, if `root` is set.

    >>> find_source("clip.mp4", root=".").uri
    '/.../clip.mp4'
    """
    name = _to_path_string(location)
    uri = (
        _join_to_root(normalise_uri(root), name)
        if root and _is_relative(name)
        else normalise_uri(name)
    )
    matches = (source for source in Inputs([uri], None, None) if source.uri == uri)
    source = next(
        matches, Source(uri, uri, error_message="it is not a single video or frame directory")
    )
    return replace(source, video=name if root else source.video)


def _to_path_string(location: object) -> str:
    if not isinstance(location, str | os.PathLike):
        raise UsageError(
            f"Expected a path or a URI, not {type(location).__name__}. For frames in "
            "memory, use uvos_stream.Segmenter().segment(rgb)."
        )
    return os.fspath(location)


@dataclass
class _DirectoryState:
    """The files of one directory that have been listed so far, excluding subdirectories."""

    uri: str
    images: list[FileInfo] = field(default_factory=list)
    video_stems: set[str] = field(default_factory=set)
    has_video: bool = False
    """True if at least one of the directory's videos is an input."""


class Inputs:
    """An iterable of unique sources. `ignored_file_count` counts the other files listed so far."""

    def __init__(
        self,
        uris: list[str],
        root: str | None,
        output_directory: str | None,
        is_video: Callable[[str], bool] = lambda video: True,
        possible_header_uri: str | None = None,
    ) -> None:
        self.uris = uris
        self._root = root
        self._output_directory = output_directory
        self._is_video = is_video
        # The URI of a list's first line, if that line may be a header instead of an input.
        self._possible_header_uri = possible_header_uri
        self.ignored_file_count = 0

    def __iter__(self) -> Iterator[Source]:
        self.ignored_file_count = 0
        seen_uris = set()
        # A shell expands `*` to both a video and its label directory.
        label_directories = {
            uri.rpartition(".")[0] for uri in self.uris if get_suffix(uri) in VIDEO_SUFFIXES
        }
        for uri in self.uris:
            for source in self._expand_uri(uri, uri in label_directories):
                if source.uri not in seen_uris:
                    seen_uris.add(source.uri)
                    yield source

    def _expand_uri(self, uri: str, is_label_directory: bool) -> Iterator[Source]:
        has_match = is_label_directory
        initial_ignored_count = self.ignored_file_count
        try:
            if file_info := files.get_file_info(uri):
                yield self._create_source(uri, (file_info,), error_message=file_info.error_message)
                return
            # File names may contain `[` or `*`, so `uri` is a glob only if it has no literal match.
            for pattern in dict.fromkeys([GlobPattern(uri), GlobPattern.from_uri(uri)]):
                for source in self._expand_pattern(pattern, is_label_directory):
                    has_match = True
                    yield source
                if has_match or self.ignored_file_count > initial_ignored_count:
                    break
        except StorageError as error:
            yield self._create_source(uri, error_message=error.cause)
            return
        if not has_match:
            path_exists = (
                self.ignored_file_count > initial_ignored_count or os.path.isdir(uri)  # noqa: PTH112
            )
            no_match_message = NOT_FOUND_MESSAGE if is_literal(uri) else "no video matches it"
            if uri == self._possible_header_uri:
                no_match_message += ". If the list's first line is a header, put # before it"
            yield self._create_source(
                uri, error_message="it contains no video" if path_exists else no_match_message
            )

    def _expand_pattern(self, pattern: GlobPattern, is_label_directory: bool) -> Iterator[Source]:
        """Yield the sources that match `pattern`, and likely thumbnails only if none is a video."""
        thumbnails: list[Source] = []
        has_video = False
        for source in self._walk_listing(pattern, is_label_directory, thumbnails):
            has_video |= get_suffix(source.uri) not in IMAGE_SUFFIXES
            yield source
        if has_video:
            self.ignored_file_count += len(thumbnails)
        else:
            yield from thumbnails

    def _walk_listing(
        self, pattern: GlobPattern, is_label_directory: bool, thumbnails: list[Source]
    ) -> Iterator[Source]:
        """Yield the sources that match `pattern`, and append likely thumbnails to `thumbnails`.

        This relies on the listing order, in which `clip.mp4` precedes `clip/`.
        """
        directory_stack: list[_DirectoryState] = []
        label_directories = {pattern.base_directory} if is_label_directory else set()
        output_directory = (
            self._output_directory
            if self._output_directory
            and get_relative_path(self._output_directory, pattern.base_directory)
            else None
        )
        for file_info in files.iter_files(pattern.base_directory, pattern.can_match_directory):
            parent, _, name = file_info.uri.rpartition("/")
            while (
                directory_stack
                and get_relative_path(file_info.uri, directory_stack[-1].uri) is None
            ):
                yield from self._iter_image_sources(directory_stack.pop(), pattern, thumbnails)
            if not directory_stack or directory_stack[-1].uri != parent:
                directory_stack.append(_DirectoryState(parent))
            directory = directory_stack[-1]
            suffix = get_suffix(name)
            is_output = (
                output_directory is not None
                and get_relative_path(file_info.uri, output_directory) is not None
            )
            is_excluded = is_output or _HIDDEN_PATH_PATTERN.search(
                file_info.uri[len(pattern.base_directory) :]
            )
            if suffix in VIDEO_SUFFIXES and not is_excluded:
                directory.video_stems.add(name.rpartition(".")[0])
            if not pattern.matches_file(file_info.uri):
                continue
            if is_excluded:
                self.ignored_file_count += 1
            elif file_info.error_message and not name:
                yield self._create_source(parent, error_message=file_info.error_message)
            elif suffix in VIDEO_SUFFIXES:
                directory.has_video = True
                yield self._create_source(
                    file_info.uri, (file_info,), error_message=file_info.error_message
                )
            elif (
                suffix in IMAGE_SUFFIXES
                and parent not in label_directories
                and not _is_label_directory(directory_stack)
            ):
                directory.images.append(file_info)
            else:
                self.ignored_file_count += 1
        while directory_stack:
            yield from self._iter_image_sources(directory_stack.pop(), pattern, thumbnails)

    def _iter_image_sources(
        self, directory: _DirectoryState, pattern: GlobPattern, thumbnails: list[Source]
    ) -> Iterator[Source]:
        """Yield the images of `directory` as one frame directory, or as one source per image.

        Still images next to a video or a frame series are ignored. Likely thumbnails are appended
        to `thumbnails` instead of being yielded.
        """
        series = () if directory.has_video else find_longest_series(directory.images)
        # Another image with the same numbers as a frame is an auxiliary file, such as its mask.
        series_numbers = set(map(parse_name_numbers, series))
        other_images = [
            image for image in directory.images if parse_name_numbers(image) not in series_numbers
        ]
        series_source = self._create_source(directory.uri, series, is_frame_directory=True)
        is_frame_directory = bool(series) and (
            self._is_video(series_source.video) or _is_frame_series(series, other_images)
        )
        if is_frame_directory or directory.has_video:
            animations = list(filter(_is_animation, other_images))
            self.ignored_file_count += len(directory.images) - len(series) - len(animations)
            yield from [series_source] * is_frame_directory
            yield from (self._create_source(image.uri, (image,)) for image in animations)
            return
        relative_path = directory.uri[len(pattern.base_directory) :]
        is_likely_thumbnail = relative_path and (
            len(directory.images) == 1 or _THUMBNAIL_PATH_PATTERN.search(relative_path)
        )
        for image in directory.images:
            source = self._create_source(image.uri, (image,), error_message=image.error_message)
            if is_likely_thumbnail and not _is_animation(image):
                thumbnails.append(source)
            else:
                yield source

    def _create_source(
        self,
        uri: str,
        file_infos: tuple[FileInfo, ...] = (),
        is_frame_directory: bool = False,
        error_message: str | None = None,
    ) -> Source:
        escaped_uri = uri.encode(errors="backslashreplace").decode()
        if escaped_uri != uri:
            uri = escaped_uri
            error_message = "its name is not UTF-8, which a table requires; rename it"
        video = (get_relative_path(uri, self._root) or ".") if self._root else uri
        return Source(video, uri, file_infos, is_frame_directory, error_message)


def _is_label_directory(directory_stack: list[_DirectoryState]) -> bool:
    """Return True if the last of `directory_stack` has a sibling video with the same stem."""
    parent, _, name = directory_stack[-1].uri.rpartition("/")
    return (
        len(directory_stack) > 1
        and directory_stack[-2].uri == parent
        and name in directory_stack[-2].video_stems
    )


def _is_frame_series(series: tuple[FileInfo, ...], other_images: list[FileInfo]) -> bool:
    # Imported lazily, because training must run without PyAV installed.
    from uvos_stream.video.still_images import has_unrelated_images

    is_majority = len(series) >= max(len(other_images), 2)
    return is_majority and not _is_animation(series[0]) and not has_unrelated_images(series)


def _is_animation(image: FileInfo) -> bool:
    try:
        return get_suffix(image.uri) in (".png", ".webp") and is_animated(
            RangedFile(image).read_range
        )
    except OutageError:
        raise
    except StorageError:
        return False


def _is_existing_path(name: str, root: str | None) -> bool:
    """Return True if `name`, read literally, is an existing file or a non-empty directory."""
    with suppress(UsageError, StorageError):
        uri = _resolve_name(name, root)
        return bool(files.get_file_info(uri) or next(files.iter_files(uri), None))
    return False


def _is_relative(name: str) -> bool:
    return "://" not in name and not name.startswith("~") and not Path(name).is_absolute()


def _join_to_root(root: str, name: str) -> str:
    return root if name == "." else normalise_uri(join_uri(root, name.removeprefix("./")))


def _resolve_name(name: str, root: str | None) -> str:
    """Return the URI of `name`. Raise `UsageError` if it is outside `root`.

    A relative name is resolved against the working directory if it exists there, and otherwise
    against `root`.
    """
    uri = normalise_uri(name)
    if root is None:
        return uri
    is_inside_root = uri == root or get_relative_path(uri, root) is not None
    if _is_relative(name):
        local_match = next(glob.iglob(name, recursive=True), None)  # noqa: PTH207
        if not (local_match or os.path.lexists(name)) or (is_bucket(root) and not is_inside_root):
            return _resolve_name(_join_to_root(root, name), root)
    if not is_inside_root:
        raise UsageError(f"{uri} is not inside --root {root}.")
    return uri
