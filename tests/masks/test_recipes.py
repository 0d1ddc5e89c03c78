"""Runs the code examples in docs/mask-table.md and docs/export.md verbatim."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

from tests.clips import iter_numbered_frames, write_video
from tests.tables import create_box_mask, write_failure_record, write_video_masks
from uvos_stream.cli.main import uvos
from uvos_stream.export.run import export
from uvos_stream.masks.reader import MaskTable

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def extract_code_blocks(language):
    text = "".join(
        (DOCS_DIRECTORY / page).read_text("utf-8") for page in ("mask-table.md", "export.md")
    )
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def create_intermittent_mask(frame, height, width):
    mask = create_box_mask(frame, height, width) & (frame in (2, 3, 5, 16, 17))
    mask[-1] = frame == 16
    return mask


@pytest.fixture(autouse=True)
def example_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fox_path = write_video(tmp_path / "fox.mp4", iter_numbered_frames(20), frame_rate=4)
    write_video_masks(tmp_path / "masks", fox_path, create_intermittent_mask, root=tmp_path)
    wind_path = shutil.copy(fox_path, tmp_path / "wind.mp4")
    write_video_masks(
        tmp_path / "masks", wind_path, lambda *args: create_box_mask(*args) & False, root=tmp_path
    )
    write_failure_record(tmp_path / "masks", "lost.mp4", "it is empty")


def test_sql_examples_return_expected_rows():
    results = [MaskTable("masks").query(sql).to_pylist() for sql in extract_code_blocks("sql")]
    assert [[tuple(row.values()) for row in result] for result in results] == [
        [("wind.mp4",)],
        [("fox.mp4", 0.5, 1.25), ("fox.mp4", 4, 4.25)],
        [("fox.mp4", 16, 1246, {"x": 0, "y": 21, "w": 112, "h": 43})],
        [("fox.mp4", 1, 3.75)],
        [("fox.mp4", 4), ("fox.mp4", 5), ("fox.mp4", 6)],
        [("lost.mp4", "failed", "it is empty")],
    ]


def test_python_examples_print_expected_output(capsys):
    for code in extract_code_blocks("python"):
        exec(code, {})
    lines = capsys.readouterr().out.splitlines()
    assert [line[:4] for line in lines[:10] if "no subject" not in line] == ["16 [", "17 ["]
    assert lines[10:] == ["fox.mp4 16 1246", "[('fox.mp4', 1246), ('wind.mp4', 0)]", "2 [] []"]


def test_shell_examples_exit_successfully(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Preserve pytest's signal handlers.
    export("masks", "png", "labels")
    Image.new("RGB", (40, 30), "blue").save("beach.jpg")
    for line in "".join(extract_code_blocks("sh")).splitlines():
        _, command, *arguments = shlex.split(line)
        # `segment` needs a model and `view` never exits, so their arguments are only parsed.
        if command in ("segment", "view"):
            uvos.get_command(None, command).make_context(command, list(arguments))
            if command == "segment":
                shutil.copytree("masks", arguments[arguments.index("--out") + 1])
            continue
        arguments += ["--where", "id = 1"] * ("redact" in arguments)  # replaces --find
        result = CliRunner().invoke(uvos, [command, *arguments], catch_exceptions=False)
        assert result.exit_code == 0, (line, result.output)
    assert [path.name for path in Path("watch").iterdir()] == ["fox.mp4"]
    assert [path.name for path in Path("best").rglob("*.jpg")] == ["fox_00016.jpg"]
