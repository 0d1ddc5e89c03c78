"""A seekable file object backed by range requests, with a block cache and limited read-ahead."""

import io
import threading
from collections import OrderedDict

from uvos_stream.storage.files import read_range
from uvos_stream.storage.store import FileInfo
from uvos_stream.storage.uri import is_bucket

_BLOCK_BYTES = 32 << 10
_MAX_READ_AHEAD_BLOCKS = 128
_MAX_CACHED_BLOCKS = 1024

# The cache is process-wide, so that reopening a video does not fetch its header again.
_block_cache: OrderedDict[tuple[FileInfo, int], bytes] = OrderedDict()
_cache_lock = threading.Lock()


class RangedFile(io.RawIOBase):
    """A read-only file object for the file version that `file_info` identifies.

    >>> from uvos_stream.storage.files import get_file_info
    >>> from uvos_stream.storage.uri import normalise_uri
    >>> RangedFile(get_file_info(normalise_uri("clip.mp4"))).read(8)[4:]
    b'ftyp'
    """

    def __init__(self, file_info: FileInfo) -> None:
        self.file_info = file_info
        self._offset = 0
        self._sequential_blocks = range(0)  # the blocks fetched since the last non-sequential read

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = max(0, offset + (0, self._offset, self.file_info.size)[whence])
        return self._offset

    def read(self, size: int | None = -1) -> bytes:
        stop = self.file_info.size if size is None or size < 0 else self._offset + size
        data = self.read_range(self._offset, min(stop, self.file_info.size))
        self._offset += len(data)
        return data

    def read_range(self, start: int, stop: int) -> bytes:
        """Return bytes [`start`, `stop`), truncated at the end of the file, without seeking."""
        stop = min(stop, self.file_info.size)
        if start >= stop or not is_bucket(self.file_info.uri):
            return read_range(self.file_info, start, stop)
        start_block = start // _BLOCK_BYTES
        stop_block = (stop - 1) // _BLOCK_BYTES + 1
        data = b"".join(
            self._read_block(block_index, stop_block)
            for block_index in range(start_block, stop_block)
        )
        return data[start - start_block * _BLOCK_BYTES : stop - start_block * _BLOCK_BYTES]

    def _read_block(self, block_index: int, stop_block: int) -> bytes:
        with _cache_lock:
            if (self.file_info, block_index) in _block_cache:
                _block_cache.move_to_end((self.file_info, block_index))
                return _block_cache[self.file_info, block_index]
        # Reading ahead by 1/8 of the sequential run keeps requests large and wastes few bytes.
        run_start = (
            self._sequential_blocks.start
            if 0 <= block_index - self._sequential_blocks.stop <= 2
            else block_index
        )
        block_count = min(
            max(stop_block - block_index, (block_index - run_start) // 8), _MAX_READ_AHEAD_BLOCKS
        )
        self._sequential_blocks = range(run_start, block_index + block_count)
        data = read_range(
            self.file_info, block_index * _BLOCK_BYTES, (block_index + block_count) * _BLOCK_BYTES
        )
        with _cache_lock:
            for offset in range(0, len(data), _BLOCK_BYTES):
                cache_key = self.file_info, block_index + offset // _BLOCK_BYTES
                _block_cache[cache_key] = data[offset : offset + _BLOCK_BYTES]
            while len(_block_cache) > _MAX_CACHED_BLOCKS:
                _block_cache.popitem(last=False)
        return data[:_BLOCK_BYTES]
