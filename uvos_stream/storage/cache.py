"""Location of the cache for regenerable data, such as ONNX graphs and training features."""

import os
from pathlib import Path


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "uvos-stream"
