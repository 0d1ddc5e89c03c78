"""Tests of the `uvos segment` code paths that do not start Ray."""

import json
import subprocess
import sys

import pytest

from tests.clips import iter_numbered_frames, write_video
from tests.servers import find_free_port
from uvos_stream.cli.main import main
from uvos_stream.cli.segment import segment_videos
from uvos_stream.settings import Settings


@pytest.fixture
def segment_runner(tmp_path, monkeypatch, capsys):
    """A function that runs the command next to `a.mp4` and returns (exit code, stdout, stderr)."""
    write_video(tmp_path / "a.mp4", iter_numbered_frames(4))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["uvos", "segment", "--out", "masks", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "There is no input"),
        (["a.mp4", "--set", "shard.frame=4"], "Did you mean shard.frames?"),
        (["a.mp4", "--set", "shard.frames=0"], "shard.frames"),
        (["a.mp4", "--fps", "0"], "fps"),
        (["a.mp4", "--fps", "nan"], "fps"),
        (["a.mp4", "--start", "2", "--end", "1"], "end must be later than start"),
        (["a.mp4", "--start", "01:30", "--end", "89"], "end must be later than start"),
        (["a.mp4", "--start", "1:75"], "start: expected seconds, MM:SS"),
        (["a.mp4", "--hints", "a.json", "--hints", "b.json"], "takes one file"),
        (["a.mp4", "--config", "a.yaml", "--config", "b.yaml"], "takes one file"),
        (["--from-list", "a.txt", "--from-list", "b.txt"], "takes one file"),
        (["a.mp4", "--gpus", "0", "--set", "device=cuda"], "gpus is 0"),
        (["a.mp4", "--preset", "quick"], "fast, balanced, best"),
        (["a.mp4", "--model", "a.mp4"], "not a safetensors"),
        (["a.mp4", "--config", "missing.yaml"], "Cannot read missing.yaml"),
        (["--from-list", "missing.txt"], "missing.txt"),
        (["a.mp4", "--out", "a.mp4/masks"], "a.mp4/masks"),
        (["a.mp4", "--out", "/tmp/runtime_resources/working_dir_files/a/b"], "Ray deletes"),
        (["a.mp4", "--address", "http://127.0.0.1:8265"], "HOST:PORT"),
        (["a.mp4", "--address", "127.0.0.1:PORT"], "Cannot join the Ray cluster"),
    ],
)
def test_invalid_usage_exits_2_before_ray_starts(
    segment_runner, tmp_path, arguments, expected_message
):
    exit_code, _, stderr = segment_runner(
        *(argument.replace("PORT", str(find_free_port())) for argument in arguments)
    )
    assert exit_code == 2
    assert expected_message in stderr
    assert not (tmp_path / "masks").exists()


def test_unavailable_device_exits_2(segment_runner, monkeypatch):
    monkeypatch.setattr("uvos_stream.actors.placement.resolve_device", lambda device: "cpu")
    exit_code, _, stderr = segment_runner("a.mp4", "--set", "device=cuda")
    assert exit_code == 2
    assert "device=cpu" in stderr


def test_invalid_credentials_or_missing_bucket_exit_2(segment_runner, bucket, monkeypatch):
    assert segment_runner("a.mp4", "--out", f"{bucket}-missing/masks")[0] == 2
    assert segment_runner(f"{bucket}-missing/in")[0] == 2
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    exit_code, stdout, stderr = segment_runner("a.mp4", "--out", f"{bucket}/masks")
    assert exit_code == 2
    assert "the secret key is incorrect" in stderr
    assert "a-wrong-secret" not in stdout + stderr


def test_dry_run_lists_planned_actions_and_writes_nothing(segment_runner, tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "notes.txt").touch()
    exit_code, stdout, _ = segment_runner(".", "--dry-run")
    assert exit_code == 1
    assert "2 inputs: 1 to segment, 1 unreadable. Ignored 1 non-video file." in stdout
    outcomes = json.loads(segment_runner("a.mp4", "--dry-run", "--json")[1])["inputs"]
    assert outcomes == [{"video": str(tmp_path / "a.mp4"), "status": "segment", "cause": None}]
    assert not (tmp_path / "masks").exists()


def test_repeated_find_options_accumulate():
    context = segment_videos.make_context(
        "segment", ["--out=masks", "--find=person", "--find=deer"]
    )
    assert Settings(find=context.params["find"]).find == ("person", "deer")


def test_control_characters_in_input_names_are_escaped(segment_runner):
    exit_code, stdout, stderr = segment_runner("missing\x1b[2J.mp4")
    assert exit_code == 1
    assert "missing\\x1b[2J.mp4" in stdout
    assert "\x1b" not in stdout + stderr


def test_cli_import_loads_no_heavy_library():
    script = "import sys, uvos_stream.cli.main; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"ray", "torch", "numpy", "pyarrow", "av", "pydantic"} & set(module_names)
