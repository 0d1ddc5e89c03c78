import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.clips import SAMPLE_CLIP
from tests.trackers import InMemoryReader, load_cockatoo_frames, run_batch_tracker
from uvos_stream.errors import UsageError
from uvos_stream.models.architecture import Architecture
from uvos_stream.models.file import SHIPPED_MODELS, build_model_metadata, find_model
from uvos_stream.models.network import load_network
from uvos_stream.structures import compute_overlap_ratio

FORMAT_1_PATH = Path(__file__).parents[1] / "fixtures" / "model-format-1.safetensors"
FORMAT_2_PATH = FORMAT_1_PATH.with_name("model-format-2.safetensors")


def run_cli(*arguments, **environment):
    command = [sys.executable, "-m", "uvos_stream", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_shipped_models_load_and_are_at_most_15_mb():
    for name in SHIPPED_MODELS:
        model = find_model(name)
        assert load_network(model).architecture.name == name
        assert len(model.content) <= 15e6


@pytest.mark.parametrize("model_path", [FORMAT_1_PATH, FORMAT_2_PATH], ids=["1", "2"])
def test_supported_model_formats_segment_the_subject(model_path):
    reader = InMemoryReader(load_cockatoo_frames()[:1])
    (actual,), _ = run_batch_tracker(reader, {"model": str(model_path)})
    (expected,), _ = run_batch_tracker(reader)
    assert compute_overlap_ratio(actual.mask(), expected.mask()) > 0.9
    # The fixture models are tiny, so their recall is low.
    assert compute_overlap_ratio(expected.mask(), actual.mask()) > 0.45


def test_format_1_model_reports_disconnected_regions_as_one_subject():
    frames = [np.hstack([frame, frame[:, ::-1]]) for frame in load_cockatoo_frames()[:6]]
    rows, _ = run_batch_tracker(
        InMemoryReader(frames), {"model": str(FORMAT_1_PATH), "looks.wide_patches": 200}
    )
    assert all(row.mask()[:, :280].any() and row.mask()[:, -280:].any() for row in rows)
    assert {tuple(subject.id for subject in row.subjects) for row in rows} == {(1,)}


@pytest.mark.parametrize(
    ("metadata_override", "expected_message"),
    [
        ({"uvos.format": "3"}, "format 3"),
        ({"uvos.encoder_sha256": "0"}, "different dinov2-s weights"),
        ({"uvos.architecture": '{"name": "other"}'}, "architecture that this version does not"),
    ],
)
def test_find_model_rejects_incompatible_metadata(tmp_path, metadata_override, expected_message):
    save_file(
        {"x": np.zeros(1)},
        tmp_path / "m.safetensors",
        build_model_metadata(Architecture()) | metadata_override,
    )
    with pytest.raises(UsageError, match=expected_message):
        find_model(str(tmp_path / "m.safetensors"))


def test_load_network_rejects_missing_weights(tmp_path):
    model = find_model("rgbl")
    weights = load_file(model.name)
    weights.popitem()
    save_file(weights, tmp_path / "m.safetensors", build_model_metadata(model.architecture))
    with pytest.raises(UsageError, match="do not match its architecture"):
        load_network(find_model(str(tmp_path / "m.safetensors")))


def test_find_model_rejects_pickle_without_executing_it(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    (tmp_path / "model.pt").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UsageError, match="not a safetensors"):
        find_model(str(tmp_path / "model.pt"))
    assert not (tmp_path / "executed").exists()


def test_encoder_download_failure_prints_offline_instructions(tmp_path):
    empty_cache_env = {"HF_HOME": str(tmp_path / "hub"), "XDG_CACHE_HOME": str(tmp_path)}
    result = run_cli(
        "segment", SAMPLE_CLIP, "--out", tmp_path / "out", HF_HUB_OFFLINE="1", **empty_cache_env
    )
    assert result.returncode == 2
    assert "uvos models download" in result.stderr
    assert "Traceback" not in result.stderr
    assert " no " in run_cli("models", "list", **empty_cache_env).stdout
