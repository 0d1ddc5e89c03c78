"""The description of one input: a video file, an image file or a frame directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from uvos_stream.errors import InputError
from uvos_stream.storage.files import get_file_info
from uvos_stream.storage.growing_file import pin_file_size
from uvos_stream.storage.store import FileInfo, OutageError, StorageError
from uvos_stream.storage.uri import is_bucket

_VIDEO_EXTENSIONS = (
    "264 265 3g2 3gp apng asf avi dav dv f4v flv gif h264 h265 hevc ivf m2t m2ts m2v m4v mjpeg "
    "mjpg mkv mod mov mp4 mpeg mpg mts mxf nut ogv qt tod ts vob webm wmv y4m"
)
VIDEO_SUFFIXES = frozenset(f".{extension}" for extension in _VIDEO_EXTENSIONS.split())
IMAGE_SUFFIXES = frozenset({".jfif", ".jpe", ".jpeg", ".jpg", ".png", ".webp"})


@dataclass(frozen=True, slots=True)
class Source:
    """An input, with its file metadata at the time it was listed."""

    video: str
    """The value of the table's `video` column: `uri`, or its path relative to the root."""
    uri: str
    files: tuple[FileInfo, ...] = ()
    """The video file, or the frame files in order."""
    is_frame_directory: bool = False
    """False for a single file, whose type (video or image) is detected when it is read."""
    error_message: str | None = None
    """The cause of an error detected during listing. Reading the source raises it."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def stem(self) -> str:
        path = PurePosixPath(self.uri)
        return path.name if self.is_frame_directory else path.stem

    def pin_size(self) -> Source:
        """Return this source fixed at its current size, so that it stays readable as it grows.

        An object in a bucket cannot be appended to, so it keeps the version that was listed.
        """
        if (
            self.error_message
            or not self.files
            or self.files[-1].sample_digest
            or is_bucket(self.uri)
        ):
            return self
        with self.translate_storage_errors():
            last_file = get_file_info(self.files[-1].uri)
        return (
            replace(self, files=(*self.files[:-1], pin_file_size(last_file))) if last_file else self
        )

    def has_grown(self) -> bool:
        """Return True if data was appended to the last file after `pin_size`."""
        with suppress(StorageError):
            if self.files[-1].sample_digest and (current_info := get_file_info(self.files[-1].uri)):
                return current_info.size > self.files[-1].size
        return False

    def build_error(self, cause: str) -> InputError:
        """Return an `InputError` whose message contains `uri` and `cause`."""
        return InputError(f"{self.uri}: {cause}.")

    @contextmanager
    def translate_storage_errors(self) -> Iterator[None]:
        """Convert a `StorageError` in the block to `InputError`, except a transient `OutageError`.

        Raise `InputError` on entry if `error_message` is set.
        """
        if self.error_message:
            raise self.build_error(self.error_message)
        try:
            yield
        except OutageError:
            raise
        except StorageError as error:
            raise InputError(str(error)) from error


def get_suffix(uri: str) -> str:
    """Return the lower-case file extension of `uri` including the dot, or "" if it has none."""
    _, dot, extension = uri.rpartition("/")[2].rpartition(".")
    return f".{extension.lower()}" if dot else ""
