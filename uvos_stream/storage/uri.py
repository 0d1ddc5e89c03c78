"""String operations on URIs: absolute paths, and `s3://` or `gs://` URIs with unescaped keys."""

import os
import re
from pathlib import Path

from uvos_stream.errors import UsageError

_SCHEME_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{1,15})://")
# An object key may contain `@`, so in a bucket URI only `user:password@` counts as credentials.
_BUCKET_USER_PATTERN = re.compile(r"(?i)\b((?:s3|gs)://)[^\s/:]*:[^\s@]*@(?:[^\s/]*@)?")
_URL_USER_PATTERN = re.compile(r"(?i)(?<!s3)(?<!gs)(://)(?:[^\s/:]*:\S*|[^\s/]*)@")
_BUCKET_QUERY_PATTERN = re.compile(
    r"(?i)\b((?:s3|gs)://[^\s?]*)\?(?=\S*(?:sig|key|token|x-amz-)\S*=)\S*"
)
_URL_QUERY_PATTERN = re.compile(r"(?i)((?<!s3)(?<!gs)://[^\s?]*)\?[^\s'\"]*")


def redact_credentials(text: str) -> str:
    """Return `text` with user names, passwords and query strings removed from its URLs.

    >>> redact_credentials("Cannot open rtsp://admin:p@ss@camera/1?token=abc")
    'Cannot open rtsp://camera/1'
    """
    for pattern in (
        _BUCKET_USER_PATTERN,
        _URL_USER_PATTERN,
        _BUCKET_QUERY_PATTERN,
        _URL_QUERY_PATTERN,
    ):
        text = pattern.sub(r"\1", text)
    return text


def normalise_uri(location: str | Path) -> str:
    """Return the canonical form of `location`, which all other storage functions require.

    >>> normalise_uri("S3://footage/2024/")
    's3://footage/2024'
    """
    text = str(location)
    if not text or "\0" in text:
        raise UsageError(f"{redact_credentials(text)!r} is not a path.")
    scheme_match = _SCHEME_PATTERN.match(text)
    if not scheme_match:
        # `Path.resolve` would follow symbolic links, and so change the name of a linked video.
        return Path(os.path.abspath(os.path.expanduser(text))).as_posix()  # noqa: PTH100, PTH111
    path = text[scheme_match.end() :].rstrip("/")
    if scheme_match[1].lower() == "file":
        return normalise_uri(path or "/")
    if scheme_match[1].lower() not in ("s3", "gs"):
        raise UsageError(
            f"Cannot use {redact_credentials(text)}: expected a local path, or an s3:// or gs:// "
            "URI."
        )
    if redact_credentials(text) != text:
        raise UsageError(
            f"The URI {redact_credentials(text)} contains credentials. Remove them, and set the "
            "standard environment variables, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if not re.fullmatch(r"[\w.-]+", path.partition("/")[0]):
        raise UsageError(f"{text} does not start with a valid bucket name.")
    return f"{scheme_match[1].lower()}://{path}"


def is_bucket(uri: str) -> bool:
    """Return True if `uri` is in an S3 or GCS bucket, and False if it is a local path."""
    return uri.startswith(("s3://", "gs://"))


def split_bucket_uri(uri: str) -> tuple[str, str]:
    """Return the bucket name and the object key of `uri`.

    >>> split_bucket_uri("s3://footage/a/b.mp4")
    ('footage', 'a/b.mp4')
    """
    bucket, _, key = uri.partition("://")[2].partition("/")
    return bucket, key


def join_uri(directory: str, *components: str) -> str:
    """Return `directory` with the path `components` appended.

    >>> join_uri("s3://footage", "a", "b.mp4")
    's3://footage/a/b.mp4'
    """
    return "/".join([directory.removesuffix("/"), *components])


def get_relative_path(uri: str, directory: str) -> str | None:
    """Return the path of `uri` relative to `directory`, or None if `uri` is not below it.

    >>> get_relative_path("/data/a/b.mp4", "/data"), get_relative_path("/database", "/data")
    ('a/b.mp4', None)
    """
    prefix = join_uri(directory, "")
    return uri[len(prefix) :] if uri.startswith(prefix) else None
