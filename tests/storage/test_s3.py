"""Every reader supports each S3 authentication method, and errors state their cause."""

import base64
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clips import iter_numbered_frames, write_video
from tests.servers import MinioServer, serve_http
from tests.tables import write_video_masks
from uvos_stream.errors import UsageError, UvosError
from uvos_stream.masks.reader import MaskTable
from uvos_stream.storage import files
from uvos_stream.storage.store import (
    AccessDeniedError,
    FileInfo,
    NotFoundError,
    OutageError,
    StorageError,
)
from uvos_stream.video.inputs import find_inputs

UNSET_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
ROLE_ARN = "arn:aws:iam::123456789012:role/test"


def build_policy_statement(bucket, action, key=None, **extra_fields):
    resource = f"arn:aws:s3:::{bucket.removeprefix('s3://')}" + (f"/{key}" if key else "")
    return {"Effect": "Allow", "Action": action, "Resource": resource, **extra_fields}


def build_team_policy(bucket, actions=("s3:GetObject", "s3:PutObject", "s3:DeleteObject")):
    condition = {"StringLike": {"s3:prefix": "team/*"}}
    return build_policy_statement(bucket, actions, "team/*"), build_policy_statement(
        bucket, "s3:ListBucket", Condition=condition
    )


def build_error_body(code, message=""):
    return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"


def count_rows(table_uri):
    return (
        MaskTable(table_uri)
        .query("SELECT count(area) AS row_count FROM masks")["row_count"][0]
        .as_py()
    )


@pytest.fixture
def clip_path(tmp_path):
    return write_video(tmp_path / "a.mp4", iter_numbered_frames(12))


@pytest.fixture
def set_endpoint(set_env):
    """A function that sets the client's endpoint URL, with dummy credentials."""
    keys = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret"}
    return lambda url: set_env(AWS_ENDPOINT_URL=url, AWS_REGION="us-east-1", **keys)


@pytest.mark.parametrize("input_path", ["team/", "team", "team/*.mp4", "team/a.mp4"])
def test_prefix_scoped_credentials_can_list_videos(minio, bucket, clip_path, set_env, input_path):
    uri = minio.upload_file(clip_path, f"{bucket}/team/a.mp4")
    set_env(**minio.create_temporary_credentials(*build_team_policy(bucket)))
    assert [
        (source.uri, source.error_message) for source in find_inputs([f"{bucket}/{input_path}"])
    ] == [(uri, None)]


def test_prefix_scoped_credentials_can_write_and_query_table(minio, bucket, clip_path, set_env):
    set_env(**minio.create_temporary_credentials(*build_team_policy(bucket)))
    write_video_masks(f"{bucket}/team", clip_path)
    assert count_rows(f"{bucket}/team/") == 12
    with pytest.raises(UsageError, match="access was denied"):
        files.check_bucket(f"{bucket}/other")


def test_access_denied_is_distinguished_from_not_found(minio, bucket, set_env):
    files.write_bytes(f"{bucket}/team/a", b"rows")
    set_env(**minio.create_temporary_credentials(*build_team_policy(bucket, ["s3:PutObject"])))
    for send_request in (files.get_file_info, files.read_bytes):
        with pytest.raises(AccessDeniedError):
            send_request(f"{bucket}/team/a")
    # AWS may also deny access to a missing key if listing is allowed only below a prefix.
    assert files.get_file_info(f"{bucket}/team/b") is None
    with pytest.raises(NotFoundError):
        files.read_bytes(f"{bucket}/team/b")


def test_query_trusts_private_ca_from_aws_ca_bundle(tmp_path, clip_path, set_env):
    server = MinioServer(tmp_path, tls=True)
    server.start_process()
    try:
        server.client.create_bucket(Bucket="masks")
        set_env(**server.env)
        write_video_masks("s3://masks", clip_path)
        assert count_rows("s3://masks") == 12
        for ca_bundle, expected_cause in (
            (None, "not trusted.*AWS_CA_BUNDLE"),
            ("/missing", "readable file"),
        ):
            set_env(AWS_CA_BUNDLE=ca_bundle)
            with pytest.raises(UsageError, match=expected_cause):
                count_rows("s3://masks")
    finally:
        server.stop_process()


def test_query_uses_role_and_endpoint_from_profile(minio, bucket, clip_path, set_env):
    write_video_masks(bucket, clip_path)
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(
        f"[profile base]\naws_access_key_id = {minio.env['AWS_ACCESS_KEY_ID']}\n"
        f"aws_secret_access_key = {minio.env['AWS_SECRET_ACCESS_KEY']}\n"
        f"[profile role]\nrole_arn = {ROLE_ARN}\nsource_profile = base\n"
        f"endpoint_url = {minio.url}\n"
    )
    set_env(AWS_PROFILE="role", AWS_ENDPOINT_URL=None, **UNSET_KEYS)
    assert count_rows(bucket) == 12


def test_query_error_reports_uri_of_denied_shard(minio, bucket, clip_path, set_env):
    write_video_masks(f"{bucket}/team", clip_path)
    last_shard_uri = [
        file_info.uri
        for file_info in files.iter_files(bucket)
        if file_info.uri.endswith(".parquet")
    ][-1]
    deny_statement = build_policy_statement(
        bucket, "s3:GetObject", last_shard_uri.removeprefix(f"{bucket}/"), Effect="Deny"
    )
    set_env(**minio.create_temporary_credentials(*build_team_policy(bucket), deny_statement))
    with pytest.raises(UvosError, match=f"{last_shard_uri}: access was denied") as exc_info:
        count_rows(f"{bucket}/team")
    assert "Traceback" not in str(exc_info.value)


def test_query_with_limit_exits_cleanly(bucket, clip_path):
    write_video_masks(bucket, clip_path, shard_frames=1)
    command = [sys.executable, "-m", "uvos_stream", "query", bucket, "FROM masks LIMIT 1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.fixture
def role_credentials(minio, bucket, set_env):
    """A role's credentials as JSON, with a private file in `bucket` and the access keys unset."""
    files.write_bytes(f"{bucket}/team/a", b"rows")
    keys = minio.create_temporary_credentials(*build_team_policy(bucket)).values()
    set_env(**UNSET_KEYS)
    fields = dict(zip(("AccessKeyId", "SecretAccessKey", "Token"), keys, strict=True))
    return json.dumps(fields | {"Expiration": "2999-01-01T00:00:00Z"})


@pytest.fixture
def _disabled_sleep(monkeypatch):
    monkeypatch.setattr(files.time, "sleep", lambda _: None)


@pytest.mark.usefixtures("_disabled_sleep")
@pytest.mark.parametrize("failure", [(503, ""), (429, ""), None])
@pytest.mark.parametrize("service", ["container", "instance", "web identity"])
def test_credential_service_outage_is_retried(
    bucket, role_credentials, set_env, tmp_path, service, failure
):
    failures = [failure] * 11

    def handle_request(request):
        if failures:
            return failures.pop()
        if service != "web identity":
            return 200, role_credentials if request.path.endswith("/role") else "role"
        fields = json.loads(role_credentials.replace('"Token"', '"SessionToken"')).items()
        keys_xml = "".join(f"<{name}>{value}</{name}>" for name, value in fields)
        tag = "AssumeRoleWithWebIdentityResult"
        return 200, f"<Reply><{tag}><Credentials>{keys_xml}</Credentials></{tag}></Reply>"

    with serve_http(handle_request) as url:
        if service == "container":
            set_env(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{url}/role")
        elif service == "instance":
            set_env(AWS_EC2_METADATA_SERVICE_ENDPOINT=url, AWS_EC2_METADATA_DISABLED="false")
        else:
            (tmp_path / "token").write_text("a token")
            set_env(AWS_WEB_IDENTITY_TOKEN_FILE=tmp_path / "token", AWS_ROLE_ARN=ROLE_ARN)
            set_env(AWS_ENDPOINT_URL_STS=url)
        assert files.read_bytes(f"{bucket}/team/a") == b"rows"
    assert not failures


@pytest.mark.usefixtures("_disabled_sleep")
def test_credential_service_rejection_is_not_an_outage(bucket, role_credentials, set_env):
    with serve_http(lambda _: (403, "no role for this pod")) as url:
        set_env(AWS_CONTAINER_CREDENTIALS_FULL_URI=url)
        with pytest.raises(StorageError, match="no role for this pod") as exc_info:
            files.read_bytes(f"{bucket}/team/a")
    assert not isinstance(exc_info.value, OutageError)


def test_anonymous_client_reloads_credentials_added_later(minio, bucket, role_credentials):
    with pytest.raises(StorageError, match="none were found"):
        files.read_bytes(f"{bucket}/team/a")
    Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text(
        f"[default]\naws_access_key_id = {minio.env['AWS_ACCESS_KEY_ID']}\n"
        f"aws_secret_access_key = {minio.env['AWS_SECRET_ACCESS_KEY']}\n"
    )
    assert files.read_bytes(f"{bucket}/team/a") == b"rows"


@pytest.mark.parametrize("send_request", [files.get_file_info, files.read_bytes])
@pytest.mark.parametrize(
    ("status", "code", "message", "expected_cause"),
    [
        (403, "InvalidObjectState", "", "archived. Restore"),
        (400, "ExpiredToken", "", "have expired"),
        (400, "InvalidToken", "", "session token"),
        (403, "RequestTimeTooSkewed", "", "clock"),
        (403, "AccessDenied", "Access Denied", "requester-pays.*AWS_REQUEST_PAYER"),
        (403, "AccessDenied", "x is not authorized to perform: kms:Decrypt", "kms:Decrypt.*allows"),
        (400, "KMS.DisabledException", "The key is disabled.", "key is disabled"),
    ],
)
def test_s3_error_code_is_translated_to_specific_message(
    set_endpoint, send_request, status, code, message, expected_cause
):
    with serve_http(lambda _: (status, build_error_body(code, message))) as url:
        set_endpoint(url)
        with pytest.raises(StorageError, match=expected_cause) as exc_info:
            send_request("s3://footage/a.mp4")
    assert "AWS_ACCESS_KEY_ID" not in str(exc_info.value)


def test_client_supports_server_without_checksum_trailers_or_conditional_deletes(set_endpoint):
    accepted_methods = []

    def handle_request(request):
        headers = " ".join(request.headers).lower()
        is_conditional_delete = request.command == "DELETE" and "if-match" in headers
        if "checksum" in headers or "trailer" in headers or is_conditional_delete:
            return 501, build_error_body("NotImplemented")
        accepted_methods.append(request.command)
        return 200, "", {"ETag": "1"}

    with serve_http(handle_request) as url:
        set_endpoint(url)
        files.write_bytes("s3://masks/a", b"rows")
        files.delete_version(FileInfo("s3://masks/a", 4, "1"))
    assert accepted_methods == ["PUT", "HEAD", "DELETE"]


def test_every_put_sends_content_md5_for_object_lock(set_endpoint):
    def handle_request(request):  # MinIO does not enforce this rule.
        expected_md5 = base64.b64encode(hashlib.md5(request.body).digest()).decode()
        if request.headers["Content-MD5"] != expected_md5:
            return 400, build_error_body(
                "InvalidRequest", "Content-MD5 is required with Object Lock"
            )
        return 200, ""

    with serve_http(handle_request) as url:
        set_endpoint(url)
        files.write_bytes("s3://masks/a", b"rows")
        assert files.create_file("s3://masks/b", b"record")
        assert files.replace_version("s3://masks/b", b"new record", "1")


def test_replace_version_raises_if_server_rejects_valid_if_match(set_endpoint):
    def handle_request(request):
        return (412, "") if request.command == "PUT" else (200, "old", {"ETag": "1"})

    with serve_http(handle_request) as url:
        set_endpoint(url)
        with pytest.raises(StorageError, match="If-Match"):
            files.replace_version("s3://masks/a", b"new", "1")


def test_request_payer_header_is_sent_only_if_configured(set_endpoint, set_env):
    payers = []

    def handle_request(request):
        payers.append(request.headers["x-amz-request-payer"])
        return 200, "<Empty/>", {"ETag": "1"}

    with serve_http(handle_request) as url:
        set_endpoint(url)
        for payer in (None, "requester"):
            set_env(AWS_REQUEST_PAYER=payer)
            files.check_bucket("s3://footage")
            files.write_bytes("s3://footage/a", b"")
            files.read_range(files.get_file_info("s3://footage/a"), 0, 8)
            files.read_bytes("s3://footage/a")
            files.delete_file("s3://footage/a")
    assert payers == [None] * 6 + ["requester"] * 6


def test_forwarded_variables_include_keys_and_exclude_machine_specific_settings(set_env):
    forwarded_variables = {
        "AWS_ACCESS_KEY_ID": "a",
        "AWS_ENDPOINT_URL": "b",
        "AWS_REQUEST_PAYER": "requester",
    }
    machine_specific_names = [
        "AWS_PROFILE",
        "AWS_CA_BUNDLE",
        "AWS_ROLE_ARN",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN",
        "GOOGLE_APPLICATION_CREDENTIALS",
    ]
    set_env(**forwarded_variables, **dict.fromkeys(machine_specific_names, "driver-value"))
    default_variables = {"AWS_SESSION_TOKEN": "", "AWS_EC2_METADATA_DISABLED": "true"}
    assert files.get_forwarded_variables() == forwarded_variables | default_variables
