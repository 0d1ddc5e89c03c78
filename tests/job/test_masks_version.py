"""Tests that any change to the code that computes masks forces a review of `MASKS_VERSION`.

Masks differ slightly between CPUs, so stored masks could not detect a small change. The source is
hashed instead, without comments, docstrings or formatting.
"""

import ast
import hashlib
from pathlib import Path

import uvos_stream
from uvos_stream.job.settings import MASKS_VERSION

PACKAGE_DIRECTORY = Path(uvos_stream.__file__).parent
SOURCE_PATTERNS = [
    "crf/*.py",
    "job/*_stage.py",
    "job/joiner.py",
    "looks/*.py",
    "masks/id_assignment.py",
    "models/*.py",
    "structures/*.py",
    "video/*.py",
    "weights/carrier.safetensors",
    "weights/vocabulary.*",
]
"""A table records the hash of `rgbl` or `manet`, and each setting, so those are not listed."""
EXCLUDED_PATHS = {
    "models/load.py",
    "models/onnx_cache.py",
    "models/part_prompts.py",
    "video/fingerprint.py",
    "video/glob_pattern.py",
    "video/inputs.py",
    "video/name_list.py",
    "video/name_table.py",
    "video/source.py",
}
RECORDED_HASHES = {2: "7b1d9629643e8830"}


def normalise_source(source):
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return "\n".join(line for line in ast.unparse(tree).splitlines() if line.strip(" '\""))


def compute_source_hash():
    source_hash = hashlib.sha256()
    for pattern in SOURCE_PATTERNS:
        paths = sorted(PACKAGE_DIRECTORY.glob(pattern))
        assert paths, f"No file matches {pattern}. Update SOURCE_PATTERNS."
        for path in paths:
            if path.relative_to(PACKAGE_DIRECTORY).as_posix() not in EXCLUDED_PATHS:
                content = path.read_bytes()
                is_python = path.suffix == ".py"
                source_hash.update(normalise_source(content).encode() if is_python else content)
    return source_hash.hexdigest()[:16]


def test_source_hash_matches_hash_recorded_for_masks_version():
    current_hash = compute_source_hash()
    assert RECORDED_HASHES.get(MASKS_VERSION) == current_hash, (
        "The code that computes masks has changed. If its rows can differ from the last release's, "
        "increment MASKS_VERSION in job/settings.py, so that a resume cannot mix them. Then record "
        f"{current_hash} for that version in RECORDED_HASHES."
    )


def test_normalise_source_ignores_comments_and_docstrings_but_not_constants():
    original = normalise_source("def get_margin():\n    return 0.5")
    assert normalise_source('def get_margin():\n    """Doc."""\n    return (0.5)  # x') == original
    assert normalise_source("def get_margin():\n    return 0.6") != original
