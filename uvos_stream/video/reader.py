"""Random access to the sampled frames of a video, with timestamps and cut flags."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager

from uvos_stream.settings import DecodeSettings
from uvos_stream.structures import Frame, FrameInfo
from uvos_stream.video.cuts import CUT_CONTEXT_FRAMES, Thumbnail, is_cut
from uvos_stream.video.decoder import open_decoder
from uvos_stream.video.image import DecodedImage
from uvos_stream.video.index import Int64Array, VideoIndex
from uvos_stream.video.sampling import estimate_frame_rate
from uvos_stream.video.source import Source

_MAX_CACHE_BYTES = 96 << 20
_CACHE_LENGTH_BOUNDS = range(2 * CUT_CONTEXT_FRAMES + 2, 256)


class VideoReader(AbstractContextManager["VideoReader"]):
    """A reader of frames by position, which is an index into `sampled_frames`.

    Recent frames are kept in an LRU cache, so a read that continues or overlaps the end of the
    previous read needs no seek. A frame that does not decode is skipped and sets `damage`. A
    storage failure raises `InputError`, or `OutageError` if a retry may succeed.

    >>> from uvos_stream.video.index import index_video
    >>> from uvos_stream.video.inputs import find_source
    >>> from uvos_stream.video.sampling import select_frames
    >>> source = find_source("clip.mp4")
    >>> index = index_video(source)
    >>> with VideoReader(source, index, select_frames(index, fps=2)) as reader:
    ...     [frame.info.frame for frame in reader.iter_frames(0, 3)]
    [0, 10, 20]
    """

    def __init__(
        self,
        source: Source,
        index: VideoIndex,
        sampled_frames: Int64Array,
        settings: DecodeSettings = DecodeSettings(),  # noqa: B008 (it is immutable)
    ) -> None:
        self.source = source
        self.index = index
        self.sampled_frames = sampled_frames
        self.frame_rate = estimate_frame_rate(index, sampled_frames)
        self._decoder = open_decoder(source, index, sampled_frames, settings.side)
        self._cache: OrderedDict[int, tuple[DecodedImage, Thumbnail] | None] = OrderedDict()
        self._cache_bytes = 0

    def __len__(self) -> int:
        return len(self.sampled_frames)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._decoder.close()
        self._cache.clear()
        self._cache_bytes = 0

    @property
    def damage(self) -> str | None:
        """A message with the file's URI, if indexing or decoding has detected corruption."""
        cause = self.index.damage or self._decoder.damage
        return cause and f"{self.source.uri} is incomplete: {cause}."

    @property
    def decoded_frame_count(self) -> int:
        """The number of frames decoded so far, including frames that are not sampled."""
        return self._decoder.decoded_frame_count

    def iter_frames(self, start: int = 0, stop: int | None = None) -> Iterator[Frame]:
        """Yield the frames at positions [`start`, `stop`), clamped to the length of the video."""
        for position in range(max(start, 0), len(self) if stop is None else min(stop, len(self))):
            # Load the cut detector's context in ascending order, to avoid a backward seek.
            for context_position in range(position - CUT_CONTEXT_FRAMES, position):
                self._load_frame(context_position)
            if cache_entry := self._load_frame(position):
                image = cache_entry[0]
                frame_index = int(self.sampled_frames[position])
                info = FrameInfo(
                    frame=frame_index,
                    position=position,
                    pts=int(self.index.pts[frame_index]),
                    time_s=float(self.index.times_s[frame_index]),
                    height=image.height,
                    width=image.width,
                    cut=self.index.has_unrelated_frames or self._is_cut(position),
                    transparent_rle=image.transparent_rle,
                )
                yield Frame(info, image.pixels)

    def find_cuts(self) -> list[int]:
        """Decode every sampled frame, and return the positions at which shots start."""
        return [frame.info.position for frame in self.iter_frames() if frame.info.cut]

    def _is_cut(self, position: int) -> bool:
        def get_thumbnail(offset: int) -> Thumbnail | None:
            for context_position in range(position + 1, position + offset):
                self._load_frame(context_position)
            cache_entry = self._load_frame(position + offset)
            return cache_entry[1] if cache_entry else None

        return is_cut(get_thumbnail)

    def _load_frame(self, position: int) -> tuple[DecodedImage, Thumbnail] | None:
        if not 0 <= position < len(self):
            return None
        if position in self._cache:
            self._cache.move_to_end(position)
            return self._cache[position]
        frame_index = int(self.sampled_frames[position])
        cache_entry = None
        if image := self._decoder.read_image(frame_index):
            cache_entry = image, Thumbnail.from_image(image, float(self.index.times_s[frame_index]))
            self._cache_bytes += image.pixels.nbytes
        self._cache[position] = cache_entry
        while len(self._cache) > _CACHE_LENGTH_BOUNDS.stop or (
            len(self._cache) > _CACHE_LENGTH_BOUNDS.start and self._cache_bytes > _MAX_CACHE_BYTES
        ):
            if evicted_entry := self._cache.popitem(last=False)[1]:
                self._cache_bytes -= evicted_entry[0].pixels.nbytes
        return cache_entry
