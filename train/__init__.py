"""Training: datasets, losses, the training loop, and its launch on Ray Train."""

import os

# Views have many shapes, and oneDNN compiles each convolution once per input shape. Its default
# cache of 1,024 primitives thrashes, which nearly doubles the step time on a CPU.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "40000")
os.environ.setdefault("LRU_CACHE_CAPACITY", "40000")
