"""Storage backend for S3 and S3-compatible servers, implemented with boto3."""

import base64
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import boto3
import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from uvos_stream.storage.s3_errors import BOTO_ERRORS, MetadataMonitor, translate_boto_error
from uvos_stream.storage.store import (
    FILE_CHANGED_MESSAGE,
    ConflictError,
    DirectoryFilter,
    FileInfo,
    ListingPage,
    Md5Checksum,
)
from uvos_stream.storage.uri import split_bucket_uri


class S3Store:
    def __init__(self) -> None:
        self._is_anonymous = False
        self._metadata_monitor = MetadataMonitor()
        self._payer_params = {}
        if os.environ.get("AWS_REQUEST_PAYER", "").lower() == "requester":
            self._payer_params = {"RequestPayer": "requester"}

    @cached_property
    def _client(self) -> Any:
        """The boto3 client, created on the first request so that credential lookup is retried."""
        core_session = botocore.session.get_session()
        session = boto3.Session(
            botocore_session=core_session, region_name=os.environ.get("AWS_REGION")
        )
        self._metadata_monitor.attach_to_session(core_session)
        self._is_anonymous = session.get_credentials() is None
        config = Config(
            signature_version=UNSIGNED if self._is_anonymous else "s3v4",
            retries={"total_max_attempts": 1},
            connect_timeout=5,
            read_timeout=20,
            max_pool_connections=32,
            # Many S3-compatible servers reject the checksums that boto3 adds by default.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        # Timestamps are unused, and parsing them takes half the time of a listing.
        core_session.get_component("response_parser_factory").set_parser_defaults(
            timestamp_parser=str
        )
        return session.client("s3", config=config)

    @contextmanager
    def translate_errors(self, uri: str) -> Iterator[None]:
        try:
            yield
        except BOTO_ERRORS as error:
            # Suppress the cause, because botocore's messages can contain a signed request.
            raise translate_boto_error(
                uri, error, self._is_anonymous, self._metadata_monitor.has_outage
            ) from None

    def get_file_info(self, uri: str) -> FileInfo:
        try:
            response = self._client.head_object(**self._build_params(uri))
        except exceptions.ClientError as error:
            if error.response["Error"].get("Code") in ("400", "401", "403"):
                # A HEAD response has no body, so send a GET to obtain the error code.
                self._client.get_object(**self._build_params(uri), Range="bytes=0-0")[
                    "Body"
                ].close()
            raise
        return FileInfo(uri, response["ContentLength"], response["ETag"])

    def read_checksum(self, file_info: FileInfo) -> Md5Checksum | None:
        """Return the MD5 checksum in the ETag of `file_info`, or None if it is not reproducible.

        The ETag is not an MD5 with KMS encryption or in a directory bucket.
        """
        if not (etag := re.fullmatch(r'"?([0-9a-f]{32})(?:-([1-9]\d*))?"?', file_info.version)):
            return None
        head_object = partial(
            self._client.head_object, **self._build_params(file_info.uri), IfMatch=file_info.version
        )
        response = head_object()
        if "kms" in response.get("ServerSideEncryption", "") or "--x-s3/" in file_info.uri:
            return None
        if not etag[2]:
            return Md5Checksum(0, etag[1])
        part_count = int(etag[2])
        try:
            first_size = head_object(PartNumber=1)["ContentLength"]
            last_size = head_object(PartNumber=part_count)["ContentLength"]
        except exceptions.ClientError:  # Some servers do not support PartNumber.
            return None
        is_uniform = first_size * (part_count - 1) + last_size == file_info.size
        return Md5Checksum(first_size, etag[1]) if is_uniform and last_size <= first_size else None

    def list_page(
        self, prefix: str, page_token: str | None, should_descend: DirectoryFilter
    ) -> ListingPage:
        bucket, key = split_bucket_uri(prefix)
        token_params = {"ContinuationToken": page_token} if page_token else {}
        response = self._client.list_objects_v2(
            Bucket=bucket, Prefix=key, **token_params, **self._payer_params
        )
        file_infos = (
            FileInfo(f"s3://{bucket}/{item['Key']}", item["Size"], item.get("ETag", ""))
            for item in response.get("Contents", ())
        )
        return file_infos, response.get("NextContinuationToken")

    def read_bytes(self, uri: str) -> bytes:
        return self._client.get_object(**self._build_params(uri))["Body"].read()

    def read_with_version(self, uri: str) -> tuple[bytes, str]:
        response = self._client.get_object(**self._build_params(uri))
        return response["Body"].read(), response["ETag"]

    def read_range(self, file_info: FileInfo, start: int, stop: int) -> bytes:
        response = self._client.get_object(
            **self._build_params(file_info.uri),
            Range=f"bytes={start}-{stop - 1}",
            IfMatch=file_info.version,
        )
        return response["Body"].read()

    def write_bytes(self, uri: str, data: bytes, replace: bool) -> None:
        precondition = {} if replace else {"IfNoneMatch": "*"}
        self._put_object(uri, data, **precondition)

    def replace_version(self, uri: str, data: bytes, version: str) -> None:
        self._put_object(uri, data, IfMatch=version)

    def move_file(self, source_uri: str, target_uri: str) -> None:
        bucket, key = split_bucket_uri(source_uri)
        self._client.copy_object(
            **self._build_params(target_uri), CopySource={"Bucket": bucket, "Key": key}
        )
        self.delete_file(source_uri)

    def delete_file(self, uri: str) -> None:
        self._client.delete_object(**self._build_params(uri))

    def delete_version(self, file_info: FileInfo) -> None:
        # Conditional deletes are recent, so some servers ignore If-Match and some reject it.
        if self.get_file_info(file_info.uri).version != file_info.version:
            raise ConflictError(file_info.uri, FILE_CHANGED_MESSAGE)
        try:
            self._client.delete_object(
                **self._build_params(file_info.uri), IfMatch=file_info.version
            )
        except exceptions.ClientError as error:
            if error.response["Error"].get("Code") != "NotImplemented":
                raise
            self.delete_file(file_info.uri)

    def _put_object(self, uri: str, data: bytes, **precondition: str) -> None:
        # Object Lock requires a checksum, and every server accepts Content-MD5.
        md5 = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        self._client.put_object(
            **self._build_params(uri), Body=data, ContentMD5=md5, **precondition
        )

    def _build_params(self, uri: str) -> dict[str, str]:
        bucket, key = split_bucket_uri(uri)
        return {"Bucket": bucket, "Key": key, **self._payer_params}
