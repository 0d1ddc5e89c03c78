"""The options of an export, and their allowed values."""

from dataclasses import dataclass

FORMATS = ("png", "coco", "yolo", "csv", "overlay", "cutout", "clips", "redact", "report")
CODECS = ("prores", "webm", "h264", "png")
REDACTION_STYLES = ("blur", "pixelate", "fill")
MAX_EDGE_PIXELS = 200
"""The maximum of `CutoutOptions.feather` and of the magnitude of `CutoutOptions.grow`."""
DEFAULT_VAL_SHARE = 0.2


@dataclass(frozen=True, slots=True)
class CutoutOptions:
    """Options of the `cutout` format, passed to `export` as `cutout_options`.

    The constructor accepts any values. `export` validates them, and raises `UsageError` before it
    writes a file.

    Args:
        codec: The output encoding. "prores" writes 10-bit ProRes 4444 to `NAME.mov`, "webm" writes
            8-bit VP9 with alpha to `NAME.webm`, and "png" writes RGBA frames to `NAME/00000.png`.
            "h264" writes `NAME.mp4`, which has no alpha channel and so requires `background`.
        feather: The distance in pixels over which the edge is blurred to each side, from 0 to 200.
        grow: The distance in pixels by which the edge moves outwards, from -200 to 200. A negative
            value moves it inwards.
        background: What replaces transparency: a CSS colour, "blur" for the blurred source frame,
            or the path of an image or a video. A file is cropped to fill the frame, and a video
            loops. None keeps the background transparent, with straight (not premultiplied) alpha.

    Example:
        >>> from uvos_stream.export.options import CutoutOptions
        >>> from uvos_stream.export.run import export
        >>> options = CutoutOptions(codec="h264", feather=2, background="#00b140")
        >>> result = export(
        ...     "masks", "cutout", "green_screen", where="time_s < 2", cutout_options=options
        ... )
        >>> result.path.name
        'clip.mp4'
    """

    codec: str = "prores"
    feather: float = 0
    grow: int = 0
    background: str | None = None
