"""Tests of hints file parsing, including its size limits and error messages."""

import io
import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from uvos_stream.errors import UsageError
from uvos_stream.hints import Rle
from uvos_stream.job.hint_file import MAX_FILE_BYTES, parse_hint_options, read_hints

HUGE_NUMBER = "9" * 400
INVALID_HINTS = {
    "repeated key": ('"points": [[1, 1]], "points": [[2, 2]]', "'points' is repeated"),
    "huge time": (f'"points": [[1, 1]], "time_s": {HUGE_NUMBER}', "time_s: "),
    "huge frame": (f'"points": [[1, 1]], "frame": {HUGE_NUMBER}', "frame: the number is too large"),
    "boolean time": ('"points": [[1, 1]], "time_s": true', "time_s: expected a number"),
    "boolean id": ('"points": [[1, 1]], "id": true', "id: expected a number"),
    "boolean coordinate": ('"points": [[true, 1]]', "points: expected a number"),
    "short box": ('"box": [1, 1, 5]', "box: a list has too few values"),
    "negative size": ('"mask": {"size": [-1, -5], "counts": "5"}', "mask.size: expected"),
    "huge size": ('"mask": {"size": [13000, 13000], "counts": [169000000]}', "67,108,864 pixels"),
    "negative run": ('"mask": {"size": [2, 2], "counts": [5, -1]}', "do not add up to 2x2"),
}


def read_hints_from_text(tmp_path, text):
    (tmp_path / "hints.json").write_text(text)
    return read_hints(tmp_path / "hints.json")


@pytest.mark.parametrize("case", INVALID_HINTS)
def test_read_hints_rejects_invalid_hint_with_cause(tmp_path, case):
    fields, message = INVALID_HINTS[case]
    with pytest.raises(UsageError, match=message):
        read_hints_from_text(tmp_path, f"[{{{fields}}}]")


@pytest.mark.parametrize("text", ["90", "1:30", "00:01:30.0"])
def test_hint_time_accepts_clock_notation(text):
    entries = [
        *read_hints([{"points": [[1, 1]], "time_s": text}]),
        *parse_hint_options([f"1,1@{text}"], []),
    ]
    assert [entry.time_s for entry in entries] == [90, 90]


def test_oversized_mask_is_rejected_before_decoding(tmp_path):
    stream = io.BytesIO()
    Image.new("1", (8193, 8192)).save(stream, "PNG")
    (tmp_path / "mask.png").write_bytes(stream.getvalue()[:100])  # Decoding it would fail.
    with pytest.raises(UsageError, match=r"mask\.png: it is 8193x8192, over the limit"):
        read_hints_from_text(tmp_path, '[{"mask": "mask.png"}]')


@pytest.mark.parametrize("item", ["[]", "[[[[[[[[]]]]]]]]"])
def test_excessive_value_count_is_rejected_before_parsing(tmp_path, item):
    text = "[" + f"{item}," * (9_000_000 // len(item)) + "[]]"
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="limit of 100,000 hints"):
            read_hints_from_text(tmp_path, text)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2 * MAX_FILE_BYTES


def test_brackets_in_strings_do_not_count_as_values(tmp_path, monkeypatch):
    monkeypatch.setattr("uvos_stream.job.hint_file.MAX_JSON_VALUES", 10)
    label = '\\"[{:' * 20
    [entry] = read_hints_from_text(tmp_path, json.dumps([{"id": 1, "label": label}]))
    assert entry.hint.label == label


@pytest.mark.parametrize("seed", range(10))
def test_compressed_and_uncompressed_rle_decode_to_original_mask(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 200, 2)) < rng.choice([0.001, 0.5, 0.999])
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
    run_lengths = np.diff(edges, prepend=0, append=mask.size).tolist()
    for counts in (Rle.from_mask(mask).counts, run_lengths):
        [entry] = read_hints([{"mask": {"size": list(mask.shape), "counts": counts}}])
        assert np.array_equal(entry.hint.mask.to_mask(), mask)
