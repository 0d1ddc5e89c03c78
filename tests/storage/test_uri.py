"""Tests of URI normalisation and credential redaction."""

import pytest

from uvos_stream.errors import UsageError
from uvos_stream.storage.uri import normalise_uri, redact_credentials


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rtsp://admin:SECRET@camera:554/a", "rtsp://camera:554/a"),
        ("rtsp://admin:S@E/C#R?ET@camera/a", "rtsp://camera/a"),
        ("at https://SECRET@host/a.mp4?X-Amz-Signature=SECRET now", "at https://host/a.mp4 now"),
        ("s3://KEY:SEC/RET@bucket/a.mp4", "s3://bucket/a.mp4"),
        ("gs://bucket/a.mp4?X-Goog-Signature=SECRET", "gs://bucket/a.mp4"),
        ("s3://bucket/me@9:30/what?.mp4", "s3://bucket/me@9:30/what?.mp4"),
        ("/data/a@b?c=d.mp4", "/data/a@b?c=d.mp4"),
    ],
)
def test_redact_credentials_removes_user_info_and_signed_queries(text, expected):
    assert redact_credentials(text) == expected


@pytest.mark.parametrize(
    "location",
    [
        "s3://KEY:SECRET@bucket/a.mp4",
        "s3://bucket/a.mp4?X-Amz-Signature=SECRET",
        "https://host/a.mp4?sig=SECRET",
        "s3:///a.mp4",
        "",
    ],
)
def test_normalise_uri_rejects_invalid_location_without_leaking_secret(location):
    with pytest.raises(UsageError) as exc_info:
        normalise_uri(location.replace("SECRET", "hunter2"))
    assert "hunter2" not in str(exc_info.value)


def test_equivalent_paths_normalise_to_same_uri(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    locations = ["a", "./b/../a/", tmp_path / "a", f"file://{tmp_path}/a"]
    assert {normalise_uri(location) for location in locations} == {f"{tmp_path.as_posix()}/a"}
