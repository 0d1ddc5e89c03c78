"""Tests of `--from-list` parsing, for plain lists and for CSV and TSV tables."""

import csv
import io
import random
import unicodedata

import pytest

from uvos_stream.errors import UsageError
from uvos_stream.video.inputs import find_inputs

LIST_FORMATS = {
    "double quotes": '"a.mp4"\r\n"b, c.mp4"\r\n',
    "single quotes": "'a.mp4'\n'b, c.mp4'",
    "comments": "# May\na.mp4  # the first\n\n#missing.mp4\nb, c.mp4",
    "comma in a comment": "a.mp4 # north, video\nb, c.mp4",
    "header": "File path\na.mp4\nb, c.mp4",
    "quoted header": '"video"\na.mp4\n"b, c.mp4"',
    "csv": 'id,video,label\n1,a.mp4,cat\n2,"b, c.mp4",dog',
    "semicolons": "name;path\nA;a.mp4\nB;b, c.mp4",
    "tabs and no header": "a.mp4\tcat\nb, c.mp4\tdog",
    "concat": "file 'a.mp4'\nfile 'b, c.mp4'",
    "print0": "a.mp4\0b, c.mp4\0",
    "first cell starts with #": 'camera,path\n#1,a.mp4\n# 2,missing.mp4\n#3,"b, c.mp4"\n#note',
    "# as a heading": '#,path\n1,a.mp4\n2,"b, c.mp4"',
    "commented path": 'path,camera\na.mp4,1\n#missing.mp4,2\n"b, c.mp4",3',
    "commented header": '# camera,path\nnorth,a.mp4\nyard,"b, c.mp4"',
    "location is a description": 'location,filename\nGate 1/2,a.mp4\nYard,"b, c.mp4"',
    "unknown headings": "Kamera;Datei\nNord;a.mp4\nHof;b, c.mp4",
    "only the wrong heading is known": 'name,recording\nnorth,a.mp4\nyard,"b, c.mp4"',
    "thumbnails": "image;clip\na.jpg;a.mp4\nb.jpg;b, c.mp4",
    "outputs that do not exist": "file;video\nout/a.mp4;a.mp4\nout/b.mp4;b, c.mp4",
    "sep line": "sep=|\ncamera|path\nnorth|a.mp4\nyard|b, c.mp4",
    "sep line and one column": "sep=,\npath\na.mp4\nb, c.mp4",
    "title rows": 'Videos,\n,\ncamera,path\nnorth,a.mp4\nyard,"b, c.mp4"',
    "empty first cell": "camera\tpath\n\ta.mp4\nyard\tb, c.mp4",
    "multiline cell": 'notes,path\n"one\ntwo",a.mp4\n"x" , "b, c.mp4"',
    "concatenated": 'id,path\n1,a.mp4\n\ufeffid,path\n2,"b, c.mp4"',
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.mp4", "b, c.mp4"):
        (tmp_path / name).write_bytes(b"x")


def resolve_list(tmp_path, text, encoding="utf-8"):
    (tmp_path / "list").write_bytes(text.encode(encoding))
    sources = find_inputs([], from_list="list", root=tmp_path)
    return [source.error_message or source.video for source in sources]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("list_format", LIST_FORMATS)
def test_list_formats_yield_identical_inputs(tmp_path, list_format, encoding):
    assert resolve_list(tmp_path, LIST_FORMATS[list_format], encoding) == ["a.mp4", "b, c.mp4"]


def test_line_naming_existing_path_is_used_verbatim(tmp_path):
    names = ["videos/d.mp4", "#1.mp4", '"e"', "f # g"]
    (tmp_path / "videos").mkdir()
    for name in names:
        (tmp_path / name).write_bytes(b"x")
    assert resolve_list(tmp_path, "\n".join(["videos", *names[1:]])) == names


def test_error_for_unknown_first_line_suggests_header(tmp_path):
    error_message, video = resolve_list(tmp_path, "Aufnahme\na.mp4")
    assert "header" in error_message
    assert video == "a.mp4"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("camera,path\n", "has no inputs", id="header only"),
        pytest.param("path\n", "has no inputs", id="one heading only"),
        pytest.param("a.mp4\n" + "a" * 200_000, "line 2: it has 200,000 char", id="long line"),
        pytest.param("a" * 5000, "a name of 5,000 characters", id="long name"),
        pytest.param('path,note\na.mp4,"5 inch\nb.mp4,x', "line 2 has an unmatched", id="quote"),
        pytest.param("id,path\n1,a.mp4\nb.mp4", "line 3 has no input in column 2", id="short row"),
        pytest.param("clip;video\na.mp4;b, c.mp4", "'clip' and 'video' both", id="two columns"),
        pytest.param("a.mp4;b, c.mp4", "Put each on its own line", id="one row"),
        pytest.param("./a.mp4".encode("utf-16-le").decode(), "not UTF-8", id="UTF-16, no BOM"),
    ],
)
def test_malformed_list_is_rejected_with_cause(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        resolve_list(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    ["camera,path\n#1,missing\nyard,clips", "missing,north\nclips,yard", "missing/,1\nclips/*,2"],
)
def test_missing_directory_in_table_is_reported(tmp_path, text):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/d.mp4").write_bytes(b"x")
    error_message, *_ = resolve_list(tmp_path, text)
    assert error_message.startswith("no such file")


@pytest.mark.parametrize("header", ["path,image", "path,thumbnail", "video,thumbnail"])
def test_directory_column_is_preferred_to_thumbnail_column(tmp_path, header):
    (tmp_path / "north").mkdir()
    for name in ("north/d.mp4", "north.jpg"):
        (tmp_path / name).write_bytes(b"x")
    assert resolve_list(tmp_path, f"{header}\nnorth,north.jpg") == ["north/d.mp4"]


def test_missing_name_with_comma_is_not_split(tmp_path):
    (tmp_path / "list").write_text("Paris, day 1.mp4")
    [source] = find_inputs([], from_list="list", root=tmp_path)
    assert source.video == "Paris, day 1.mp4"


@pytest.mark.parametrize(("file_form", "list_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_name_matches_file_in_either_unicode_form(tmp_path, file_form, list_form):
    file_name = unicodedata.normalize(file_form, "café.mp4")
    (tmp_path / file_name).write_bytes(b"x")
    assert resolve_list(tmp_path, unicodedata.normalize(list_form, file_name)) == [file_name]


def test_path_column_is_detected_in_random_tables(tmp_path):
    rng = random.Random(0)
    names = ["a.mp4", "b, c.mp4"]
    values = ["#1", "North gate", "", "1,5", 'a "b"', "x;y", "1/2/2024", "video", "two\nlines"]
    for _ in range(300):
        headings = rng.sample(
            ["location", "name", "source", "id", "Notiz", "#id"], rng.randint(1, 4)
        )
        rows = [headings, *([rng.choice(values) for _ in headings] for _ in names)]
        index = rng.randint(0, len(headings))
        for row, cell in zip(
            rows, [rng.choice(["path", "File name", "Datei"]), *names], strict=True
        ):
            row.insert(index, cell)
        titles = rng.choice([[], [["Report"]], [["Videos"] + [""] * (len(headings) - 1), []]])
        stream = io.StringIO()
        quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        csv.writer(stream, delimiter=rng.choice(",;\t"), quoting=quoting).writerows(titles + rows)
        assert resolve_list(tmp_path, stream.getvalue()) == names, stream.getvalue()


def test_dash_reads_list_from_stdin(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a.mp4\n")))
    assert [source.video for source in find_inputs([], from_list="-", root=tmp_path)] == ["a.mp4"]
