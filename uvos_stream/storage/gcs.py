"""Storage backend for Google Cloud Storage.

It uses Google's client library, which supports object generations and conditional writes.
"""

import base64
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import google.auth
import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.auth.transport.requests import Request
from google.cloud.storage import Blob, Bucket, Client
from google.cloud.storage.exceptions import DataCorruption

from uvos_stream.storage.store import (
    AccessDeniedError,
    CredentialsError,
    CredentialsOutageError,
    DirectoryFilter,
    FileInfo,
    ListingPage,
    Md5Checksum,
    MissingCredentialsError,
    OutageError,
    StorageError,
    build_http_error,
    is_transient,
)
from uvos_stream.storage.uri import split_bucket_uri

_KEY_FILE_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
_QUOTA_PROJECT_VARIABLE = "GOOGLE_CLOUD_QUOTA_PROJECT"
_LOGIN_INSTRUCTION = (
    f"Run `gcloud auth application-default login`, or set {_KEY_FILE_VARIABLE} to a key file"
)
_CONNECTION_ERRORS = (
    requests.RequestException,
    urllib3.exceptions.HTTPError,
    ConnectionError,
    DataCorruption,
)
_NO_RETRY_OPTIONS = {"retry": None, "timeout": (5, 20)}


class _MetadataMonitor(Request):
    """A transport that detects a metadata service outage, which google-auth treats as absence."""

    has_outage = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        response = super().__call__(*args, **kwargs)
        self.has_outage |= is_transient(response.status)
        return response


class GcsStore:
    def __init__(self) -> None:
        self._anonymous_reason: str | None = None
        self._metadata_monitor = _MetadataMonitor()

    @cached_property
    def _client(self) -> Client:
        """The GCS client, created on the first request so that credential lookup is retried."""
        if os.environ.get("STORAGE_EMULATOR_HOST"):
            self._anonymous_reason = "none are sent to STORAGE_EMULATOR_HOST"
            return Client.create_anonymous_client()
        try:
            return Client(None, google.auth.default(request=self._metadata_monitor)[0])
        except DefaultCredentialsError as error:
            self._anonymous_reason = (
                str(error.args[0]) if os.environ.get(_KEY_FILE_VARIABLE) else "none found"
            )
            return Client.create_anonymous_client()

    @contextmanager
    def translate_errors(self, uri: str) -> Iterator[None]:
        try:
            yield
        except GoogleAPICallError as error:
            raise self._translate_api_error(uri, error) from None
        except GoogleAuthError as error:
            # After a 401 response the library refreshes its credentials, even if it has none.
            raise self._build_anonymous_error(uri) or _translate_auth_error(uri, error) from None
        except _CONNECTION_ERRORS as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                cause = (
                    "the certificate of GCS is not trusted. Set REQUESTS_CA_BUNDLE to the "
                    "certificate of its CA"
                )
                raise StorageError(uri, cause) from None
            raise OutageError(uri, f"GCS does not respond ({type(error).__name__})") from None
        except ValueError as error:
            raise StorageError(uri, str(error)) from None

    def _translate_api_error(self, uri: str, error: GoogleAPICallError) -> StorageError:
        status = error.code or 500
        try:
            detail = error.response.json()["error"]["message"].rstrip(".")
        except AttributeError, LookupError, TypeError, ValueError:
            # The error body of a download is plain text.
            detail = getattr(error.response, "text", "")[:300].strip(". \n") or f"HTTP {status}"
        if "requester pays" in detail.lower():
            cause = (
                f"the bucket is requester-pays. Set {_QUOTA_PROJECT_VARIABLE} to the project to "
                "bill"
            )
            return StorageError(uri, cause)
        if status not in (401, 403):
            return build_http_error(uri, status, detail)
        if anonymous_error := self._build_anonymous_error(uri):
            return anonymous_error
        if status == 401:
            return CredentialsError(
                uri, f"the credentials were rejected ({detail}). {_LOGIN_INSTRUCTION}"
            )
        return AccessDeniedError(
            uri, f"access was denied ({detail}). Check the account's permissions"
        )

    def _build_anonymous_error(self, uri: str) -> StorageError | None:
        if not self._anonymous_reason:
            return None
        if self._metadata_monitor.has_outage:
            return CredentialsOutageError(uri, "the credential service is not available")
        reason = self._anonymous_reason.rstrip(".")
        return MissingCredentialsError(
            uri, f"access requires credentials ({reason}). {_LOGIN_INSTRUCTION}"
        )

    def get_file_info(self, uri: str) -> FileInfo:
        blob = self._get_blob(uri)
        blob.reload(**_NO_RETRY_OPTIONS)
        return FileInfo(uri, blob.size, str(blob.generation))

    def read_checksum(self, file_info: FileInfo) -> Md5Checksum | None:
        """Return the MD5 of `file_info`, or None if the object is composite or was replaced."""
        blob = self._get_blob(file_info.uri)
        blob.reload(**_NO_RETRY_OPTIONS)
        if not blob.md5_hash or str(blob.generation) != file_info.version:
            return None
        return Md5Checksum(0, base64.b64decode(blob.md5_hash).hex())

    def list_page(
        self, prefix: str, page_token: str | None, should_descend: DirectoryFilter
    ) -> ListingPage:
        bucket, key = split_bucket_uri(prefix)
        fields = "items(name,size,generation),nextPageToken"
        blobs = self._client.list_blobs(
            self._get_bucket(bucket),
            prefix=key,
            page_token=page_token,
            fields=fields,
            **_NO_RETRY_OPTIONS,
        )
        file_infos = (
            FileInfo(f"gs://{bucket}/{blob.name}", blob.size, str(blob.generation))
            for blob in next(blobs.pages)
        )
        return file_infos, blobs.next_page_token

    def read_bytes(self, uri: str) -> bytes:
        return self._get_blob(uri).download_as_bytes(**_NO_RETRY_OPTIONS)

    def read_with_version(self, uri: str) -> tuple[bytes, str]:
        blob = self._get_blob(uri)
        return blob.download_as_bytes(**_NO_RETRY_OPTIONS), str(blob.generation or 0)

    def read_range(self, file_info: FileInfo, start: int, stop: int) -> bytes:
        return self._get_blob(file_info.uri).download_as_bytes(
            start=start,
            end=stop - 1,
            if_generation_match=int(file_info.version),
            checksum=None,
            **_NO_RETRY_OPTIONS,
        )

    def write_bytes(self, uri: str, data: bytes, replace: bool) -> None:
        self._upload_bytes(uri, data, None if replace else 0)

    def replace_version(self, uri: str, data: bytes, version: str) -> None:
        self._upload_bytes(uri, data, int(version))

    def move_file(self, source_uri: str, target_uri: str) -> None:
        blob = self._get_blob(source_uri)
        blob.bucket.copy_blob(
            blob, blob.bucket, split_bucket_uri(target_uri)[1], **_NO_RETRY_OPTIONS
        )
        self.delete_file(source_uri)

    def delete_file(self, uri: str) -> None:
        self._get_blob(uri).delete(**_NO_RETRY_OPTIONS)

    def delete_version(self, file_info: FileInfo) -> None:
        self._get_blob(file_info.uri).delete(
            if_generation_match=int(file_info.version), **_NO_RETRY_OPTIONS
        )

    def _upload_bytes(self, uri: str, data: bytes, generation: int | None) -> None:
        self._get_blob(uri).upload_from_string(
            data, "application/octet-stream", if_generation_match=generation, **_NO_RETRY_OPTIONS
        )

    def _get_bucket(self, name: str) -> Bucket:
        return self._client.bucket(
            name, user_project=os.environ.get(_QUOTA_PROJECT_VARIABLE) or None
        )

    def _get_blob(self, uri: str) -> Blob:
        bucket, key = split_bucket_uri(uri)
        return self._get_bucket(bucket).blob(key)


def _translate_auth_error(uri: str, error: GoogleAuthError) -> StorageError:
    is_transport_error = any(
        isinstance(exception, TransportError) for exception in (error, error.__cause__)
    )
    # A 4xx response from the metadata service, as on a machine with no service account, is also
    # raised as a TransportError.
    if error.retryable or (is_transport_error and not re.search(r"Status: 40[0-4]", str(error))):
        return CredentialsOutageError(uri, "the credential service is not available")
    detail = str(error.args[0] if error.args else type(error).__name__)[:300].rstrip(".")
    return CredentialsError(
        uri, f"the credentials cannot be renewed ({detail}). {_LOGIN_INSTRUCTION}"
    )
