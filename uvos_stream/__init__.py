"""Unsupervised video object segmentation: detects and tracks a video's subjects with no prompt.

- `segment` runs a resumable batch job on Ray, and writes the masks as a Parquet table.
- `iter_rows` segments one video in the calling process, and yields a `MaskRow` for each frame.
- `Segmenter` segments frames from memory, one at a time, and accepts hints.
- `MaskTable` reads and queries a table.
- `Client` sends frames to a live server.

Errors that a user can cause are subclasses of `UvosError`.

Example:
    >>> import uvos_stream as uvos
    >>> rows = list(uvos.iter_rows("clip.mp4", fps=1, end=2))
    >>> [row.time_s for row in rows]
    [0.0, 1.0]
    >>> rows[0].mask().shape
    (720, 1280)
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uvos_stream.batch import segment
    from uvos_stream.errors import InputError, UsageError, UvosError
    from uvos_stream.job.rows import iter_rows
    from uvos_stream.job.summary import Summary
    from uvos_stream.live.client.connection import Client
    from uvos_stream.masks.reader import MaskTable
    from uvos_stream.masks.row import MaskRow, Subject
    from uvos_stream.segmenter import Segmenter

# The libraries read these variables at import, and every uvos process imports this module first.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Users set a very large value to disable the hub's timeout, but httpcore2 overflows above 24 days.
if (_timeout_s := os.environ.get("HF_HUB_ETAG_TIMEOUT", "")).isdecimal():
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(_timeout_s), 24 * 24 * 3600))

# Imported on first use, so that a command or a worker loads only what it needs.
_LAZY_IMPORTS = {
    "segment": "batch",
    "Segmenter": "segmenter",
    "iter_rows": "job.rows",
    "Summary": "job.summary",
    "MaskRow": "masks.row",
    "Subject": "masks.row",
    "MaskTable": "masks.reader",
    "Client": "live.client.connection",
    "UvosError": "errors",
    "UsageError": "errors",
    "InputError": "errors",
}
__all__ = [
    "Client",
    "InputError",
    "MaskRow",
    "MaskTable",
    "Segmenter",
    "Subject",
    "Summary",
    "UsageError",
    "UvosError",
    "iter_rows",
    "segment",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
