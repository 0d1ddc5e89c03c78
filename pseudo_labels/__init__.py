"""Pseudo-labelling of training data: DETR detects objects, and SAM 2.1 segments and tracks them."""

import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
