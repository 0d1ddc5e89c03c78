"""An S3 or GCS request is retried if its response fails after the headers."""

import json
import os
import socket
import struct

import pytest

from tests.servers import create_certificate, serve_http
from uvos_stream.storage import files
from uvos_stream.storage.store import FileInfo, OutageError, StorageError

CONTENT = "0123456789"
LISTING_BY_SCHEME = {
    "s3": "<List><Contents><Key>a</Key><Size>10</Size><ETag>1</ETag></Contents></List>",
    "gs": json.dumps({"items": [{"name": "a", "size": "10", "generation": "1"}]}),
}
RAW_BYTES_BY_FAILURE = {
    "corrupt record": b"\x17\x03\x03\x00\x20" + bytes(32),
    "plain text": b"HTTP/1.1 502 Bad Gateway\r\n\r\n",
    "truncated record": b"\x17\x03\x03\x00\x20",
    "reset": b"",
}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return create_certificate(tmp_path_factory.mktemp("tls") / "certificates")


@pytest.fixture
def set_endpoint(set_env, certificate, monkeypatch):
    monkeypatch.setattr(files.time, "sleep", lambda _: None)
    set_env(AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="secret", AWS_REGION="us-east-1")
    set_env(AWS_CA_BUNDLE=certificate, REQUESTS_CA_BUNDLE=certificate)
    return lambda url: set_env(AWS_ENDPOINT_URL=url, STORAGE_EMULATOR_HOST=url)


def send_malformed_response(request, body, failure):
    """Send the headers and part of `body` through TLS, then write to the TCP socket directly."""
    request.send_response_only(200)
    request.send_header("Content-Length", len(body))
    request.end_headers()
    request.wfile.write(body[:4].encode())
    os.write(request.connection.fileno(), RAW_BYTES_BY_FAILURE[failure])
    if failure == "reset":
        request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        os.close(request.connection.detach())


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_malformed_response_is_retried_as_outage(scheme, certificate, set_endpoint, monkeypatch):
    file_info = FileInfo(f"{scheme}://footage/a", len(CONTENT), "1")
    failures = []

    def handle_request(request):
        body = LISTING_BY_SCHEME[scheme] if "prefix=" in request.path else CONTENT
        if failures:
            return send_malformed_response(request, body, failures.pop())
        return 200, body

    with serve_http(handle_request, certificate) as url:
        set_endpoint(url)
        for send_request, expected in [
            (lambda: list(files.iter_files(f"{scheme}://footage")), [file_info]),
            (lambda: files.read_bytes(file_info.uri), CONTENT.encode()),
            (lambda: files.read_range(file_info, 0, file_info.size), CONTENT.encode()),
        ]:
            failures.extend(RAW_BYTES_BY_FAILURE)
            assert send_request() == expected
            assert not failures
        monkeypatch.setattr(files, "RETRY_TIMEOUT_S", 0)
        failures.append("corrupt record")
        with pytest.raises(OutageError, match="does not respond"):
            files.read_bytes(file_info.uri)


def test_https_endpoint_without_tls_raises_configuration_error(set_endpoint):
    with serve_http(lambda _: (200, CONTENT)) as url:
        set_endpoint(url.replace("http:", "https:"))
        with pytest.raises(StorageError, match="does not support HTTPS"):
            files.read_bytes("s3://footage/a")
