import pytest

from uvos_stream.errors import UsageError
from uvos_stream.live.cameras.address import RtspAddress
from uvos_stream.live.server.settings import ServeSettings


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:secret@Cam.test/main", "rtsp://cam.test:554/main"),
        ("RTSP://admin:a/se@cret#?@[::1]:8554/main", "rtsp://[::1]:8554/main"),
        ("rtsp://cam.test/live?password=secret", "rtsp://cam.test:554/live"),
        ("rtsp://cam.test/user=admin_password=secret_channel=1", "rtsp://cam.test:554/user"),
        (" rtsp://cam.test\n", "rtsp://cam.test:554"),
    ],
)
def test_address_string_omits_password(url, expected):
    assert str(RtspAddress.from_url(url)) == expected


def test_relay_url_escapes_password_exactly_once():
    for password in ("p@ss/1", "p%40ss%2F1"):
        address = RtspAddress.from_url(f"rtsp://me:{password}@cam.test/a?b=c")
        assert address.build_relay_url(9) == "rtsp://me:p%40ss%2F1@127.0.0.1:9/a?b=c"


@pytest.mark.parametrize(
    "url",
    [
        "/secret.mp4",
        "tcp://cam.test/secret",
        "rtsp://",
        "rtsp://admin:secret",
        "rtsp://cam.test:99999/secret",
        "rtsp://cam.test/secret\r\nHeader: 1",
    ],
)
def test_invalid_url_is_rejected_without_echoing_it(url):
    with pytest.raises(UsageError) as exc_info:
        ServeSettings.from_layers(overrides={"cameras.pull": {"door": url}})
    assert "secret" not in str(exc_info.value)


@pytest.mark.parametrize(
    ("netloc", "expected"),
    [
        ("cam.test:9", True),
        ("cam.test.other.test", False),
        ("cam.test@other.test", False),
        ("gate.test:8554", True),
        ("gate.test", False),
        ("192.0.2.77", True),
        ("198.51.100.1", False),
    ],
)
def test_allowlist_matches_exact_host_port_or_network(netloc, expected):
    allowlist = ["CAM.test", "gate.test:8554", "192.0.2.0/24"]
    assert RtspAddress.from_url(f"rtsp://{netloc}/a").is_allowed(allowlist) == expected
