"""Real servers for tests, bound to loopback."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import pytest

TOOLS_DIRECTORY = Path(__file__).parents[1] / ".tools" / "bin"


def find_server_executable(name):
    """Return the path of the executable `name` on PATH or in .tools/bin, or skip the test."""
    path = shutil.which(name) or shutil.which(name, path=TOOLS_DIRECTORY)
    if not path:
        pytest.skip(f"{name} is not on PATH or in .tools/bin; `make tools` installs it")
    return path


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fetch_url(url, ca_file=None):
    """Return the response body of `url`, bypassing proxies. `ca_file` is a trusted certificate."""
    https_handler = urllib.request.HTTPSHandler(
        context=ca_file and ssl.create_default_context(cafile=ca_file)
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https_handler)
    with opener.open(url, timeout=10) as response:
        return response.read().decode()


def wait_for_http(url, process, timeout_s=90, ca_file=None):
    """Poll `url` until it succeeds, and return its body.

    Re-raise the last error if `process` exits or `timeout_s` elapses.
    """
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return fetch_url(url, ca_file)
        except OSError:
            if process.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.1)


@contextmanager
def serve_http(handle_request, certificate=None):
    """Run an HTTP server within the context, and yield its URL.

    `handle_request(request)` returns (status, body) or (status, body, headers), or None to close
    the connection. With a `certificate` from `create_certificate`, the server uses TLS.
    """

    class RequestHandler(BaseHTTPRequestHandler):
        def send_reply(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if response := handle_request(self):
                status, body, headers = (*response, {})[:3]
                self.send_response_only(status)
                for name, value in ({"Content-Length": len(body.encode())} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body.encode())

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = send_reply

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, Path(certificate).with_name("private.key"))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class MinioServer:
    """A local S3 server. `env` has the environment variables that a client needs.

    `stop_process` and `start_process` simulate an outage. With `tls`, the server uses a self-signed
    certificate.
    """

    def __init__(self, directory, *, tls=False):
        self._executable = find_server_executable("minio")
        self._directory = directory
        self._address = f"127.0.0.1:{find_free_port()}"
        self.url = f"{'https' if tls else 'http'}://{self._address}"
        self._certificate = create_certificate(directory / "certs") if tls else None
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "test-user",
            "AWS_SECRET_ACCESS_KEY": "test-secret-key",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        } | ({"AWS_CA_BUNDLE": self._certificate} if tls else {})
        self.client = self._create_client("s3")

    def _create_client(self, service):
        return boto3.client(
            service,
            endpoint_url=self.url,
            aws_access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            region_name="us-east-1",
            verify=self._certificate,
        )

    def create_temporary_credentials(self, *statements):
        """Return the environment variables of credentials limited to the policy `statements`."""
        policy = {"Version": "2012-10-17", "Statement": statements}
        credentials = self._create_client("sts").assume_role(
            RoleArn="arn:aws:iam::123456789012:role/test",
            RoleSessionName="test",
            Policy=json.dumps(policy),
        )["Credentials"]
        return {
            "AWS_ACCESS_KEY_ID": credentials["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": credentials["SecretAccessKey"],
            "AWS_SESSION_TOKEN": credentials["SessionToken"],
        }

    def start_process(self):
        server_variables = {
            "MINIO_ROOT_USER": self.env["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.env["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_PROMETHEUS_AUTH_TYPE": "public",
        }
        directory_arguments = ["--certs-dir", self._directory / "certs", self._directory / "data"]
        self._process = subprocess.Popen(
            [
                self._executable,
                "server",
                "--quiet",
                "--address",
                self._address,
                *directory_arguments,
            ],
            env=os.environ | server_variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_for_http(f"{self.url}/minio/health/cluster", self._process, ca_file=self._certificate)

    def stop_process(self):
        self._process.kill()
        self._process.wait()

    def upload_file(self, path, uri):
        """Copy the local file at `path` to `uri`, and return `uri`."""
        bucket, _, key = uri.removeprefix("s3://").partition("/")
        self.client.put_object(Bucket=bucket, Key=key, Body=Path(path).read_bytes())
        return uri


def create_certificate(directory):
    """Write a self-signed certificate and its key to `directory`. Return the certificate's path."""
    directory.mkdir()
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout private.key -out public.crt"
    subject_options = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        f"{command} {subject_options}".split(), cwd=directory, check=True, capture_output=True
    )
    return str(directory / "public.crt")
