"""GCS credential lookup is retried during an outage, and errors state their cause."""

import json
import subprocess
import sys

import pytest

from tests.servers import serve_http
from uvos_stream.storage import files
from uvos_stream.storage.store import StorageError


def build_error_response(status, message):
    return status, json.dumps({"error": {"code": status, "message": message}})


@pytest.mark.parametrize("send_request", [files.get_file_info, files.read_bytes])
def test_requester_pays_bucket_requires_quota_project(set_env, send_request):
    def handle_request(request):
        if "userProject=billed-project" in request.path:
            return 200, json.dumps({"size": "1", "generation": "1"})
        return build_error_response(
            400, "Bucket is a requester pays bucket but no user project provided."
        )

    with serve_http(handle_request) as url:
        set_env(STORAGE_EMULATOR_HOST=url)
        with pytest.raises(StorageError, match=r"requester-pays.*GOOGLE_CLOUD_QUOTA_PROJECT"):
            send_request("gs://footage/a")
        set_env(GOOGLE_CLOUD_QUOTA_PROJECT="billed-project")
        files.check_bucket("gs://footage")
        assert send_request("gs://footage/a")


def test_missing_key_file_is_reported_in_error(set_env, tmp_path):
    with serve_http(lambda _: build_error_response(401, "Anonymous caller")) as url:
        set_env(API_ENDPOINT_OVERRIDE=url, GOOGLE_APPLICATION_CREDENTIALS=tmp_path / "key.json")
        with pytest.raises(StorageError, match=r"key\.json was not found"):
            files.get_file_info("gs://footage/a")


@pytest.mark.parametrize(("path", "failure_count"), [("/", 3), ("/token", 6)])
def test_metadata_service_outage_is_retried(set_env, path, failure_count):
    failures = [(503, "")] * failure_count

    def handle_metadata_request(request):
        if request.path.partition("?")[0].endswith(path) and failures:
            return failures.pop()
        headers = {"Metadata-Flavor": "Google", "Content-Type": "text/plain"}
        if "service-accounts" not in request.path:
            return 200, "googleapis.com", headers
        account = {"email": "test", "scopes": [], "access_token": "good", "expires_in": 3600}
        return 200, json.dumps(account), headers | {"Content-Type": "application/json"}

    def handle_bucket_request(request):
        is_authorised = request.headers["Authorization"] == "Bearer good"
        return (200, "rows") if is_authorised else build_error_response(401, "Anonymous caller")

    with (
        serve_http(handle_metadata_request) as metadata_url,
        serve_http(handle_bucket_request) as url,
    ):
        host = metadata_url.removeprefix("http://")
        set_env(GCE_METADATA_HOST=host, GCE_METADATA_IP=host, NO_GCE_CHECK=None)
        set_env(API_ENDPOINT_OVERRIDE=url)
        # Use a subprocess, because google-auth reads these variables at import time.
        program = (
            "import time; time.sleep = lambda _: None\n"
            "from uvos_stream.storage import files; print(files.read_bytes('gs://footage/a'))"
        )
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout, failures) == ("b'rows'\n", []), result.stderr
