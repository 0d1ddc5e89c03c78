import asyncio

import pytest
from starlette.responses import Response
from websockets.exceptions import InvalidStatus

from tests.live.helpers import run_server
from uvos_stream.web.guard import AccessMiddleware, AccessSettings, Token

ACCESS_SETTINGS = {"access.hosts": ["uvos.test"], "access.origins": ["https://app.test/"]}


@pytest.fixture(scope="module")
def server():
    with run_server(ACCESS_SETTINGS) as endpoint:
        yield endpoint


def get_handshake_status(server, path="/v1/stream", **options):
    try:
        with server.open_socket(path, **options):
            return 101
    except InvalidStatus as error:
        return error.response.status_code


@pytest.mark.parametrize(
    ("host", "origin", "is_allowed"),
    [
        ("127.0.0.1:8000", None, True),
        ("localhost:8000", "http://localhost:8000", True),
        ("[::1]:8000", "http://[::1]:8000", True),
        ("uvos.test", "https://uvos.test", True),
        ("localhost:8000", "https://app.test", True),
        ("localhost:8000", "http://other.test", False),
        ("localhost:8000", "http://localhost:3000", False),
        ("localhost:8000", "null", False),
        ("other.test:8000", None, False),
        ("other.test:8000", "http://other.test:8000", False),
        ("localhost.other.test", None, False),
        ("192.0.2.1:8000", None, False),
    ],
)
def test_disallowed_host_or_origin_returns_403(server, host, origin, is_allowed):
    assert get_handshake_status(server, host=host, origin=origin) == (101 if is_allowed else 403)
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    assert server.send_request("GET", "/v1/cameras", headers=headers)[0] == (
        200 if is_allowed else 403
    )


def test_token_is_required_except_for_page_and_health_check():
    valid_headers = {"Authorization": "Bearer key"}
    invalid_headers = {"Authorization": "Bearer kéy"}
    with run_server(token=Token("key", is_always_required=True)) as server:
        for path in ("/v1/cameras", "/v1/info", "/metrics", "/openapi.json"):
            statuses = [
                server.send_request("GET", path, headers=headers)[0]
                for headers in ({}, invalid_headers, valid_headers)
            ]
            assert statuses == [401, 401, 200]
        assert server.send_request("GET", "/")[0] == 200
        assert (
            get_handshake_status(server)
            == get_handshake_status(server, "/v1/cameras/a/rows?token=no")
            == 403
        )
        assert get_handshake_status(server, additional_headers=valid_headers) == 101
        assert get_handshake_status(server, "/v1/stream?token=key") == 101


@pytest.mark.parametrize(("query", "status"), [(b"", 401), (b"token=key", 200)])
def test_non_loopback_connection_requires_token_regardless_of_host_header(query, status):
    scope = {"type": "http", "path": "/metrics", "query_string": query}
    scope |= {"server": ("192.0.2.1", 8000), "headers": [(b"host", b"localhost")]}
    sent_messages = asyncio.Queue()
    asyncio.run(
        AccessMiddleware(Response(), AccessSettings(), Token("key"))(scope, None, sent_messages.put)
    )
    assert sent_messages.get_nowait()["status"] == status


def test_oversized_body_returns_413(server):
    assert server.send_request("POST", "/v1/cameras", {"url": "x" * 20_000})[0] == 413
