"""Translation of boto3 exceptions into `StorageError`s that state the cause and the remedy.

The class of the resulting error determines whether the request is retried.
"""

import re
import traceback
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import urllib3
from botocore import exceptions
from botocore.parsers import ResponseParserError
from botocore.session import Session

from uvos_stream.storage.store import (
    AccessDeniedError,
    CredentialsError,
    CredentialsOutageError,
    MissingCredentialsError,
    OutageError,
    StorageError,
    build_http_error,
    is_transient,
)

BOTO_ERRORS = (
    exceptions.ClientError,
    exceptions.BotoCoreError,
    ResponseParserError,
    urllib3.exceptions.HTTPError,
    RuntimeError,
    ValueError,
)
"""The exception types that a boto3 call can raise."""

_S3_OPERATIONS = (
    "HeadObject",
    "GetObject",
    "PutObject",
    "CopyObject",
    "DeleteObject",
    "ListObjectsV2",
)
_CONNECTION_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
)
_INTERRUPTED_UPLOAD_CODES = ("RequestTimeout", "BadDigest", "IncompleteBody")
_LOGIN_INSTRUCTION = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
_EXPIRED_MESSAGE = "the credentials have expired. Renew them, and run the command again"
_INVALID_TOKEN_MESSAGE = (
    "the session token is invalid or has expired. Renew it, or unset AWS_SESSION_TOKEN"
)
_CREDENTIAL_MESSAGES_BY_CODE = {
    "ExpiredToken": _EXPIRED_MESSAGE,
    "TokenRefreshRequired": _EXPIRED_MESSAGE,
    "InvalidToken": _INVALID_TOKEN_MESSAGE,
    "InvalidTokenId": _INVALID_TOKEN_MESSAGE,
    "InvalidAccessKeyId": "the server does not recognise the access key. Check AWS_ACCESS_KEY_ID "
    "or the profile, and AWS_ENDPOINT_URL; a temporary key may have expired",
    "SignatureDoesNotMatch": "the secret key is incorrect. Check AWS_SECRET_ACCESS_KEY or the "
    "profile",
}
_MESSAGES_BY_CODE = {
    "NoSuchBucket": "there is no such bucket",
    "InvalidObjectState": "the object is archived. Restore it, for example with `aws s3api "
    "restore-object`, and run the command again",
    "RequestTimeTooSkewed": "the clock skew between this machine and the server is too large. "
    "Synchronise the system clock",
}


class MetadataMonitor:
    """A detector of instance metadata service outages, which boto3 treats as a missing role."""

    has_outage = False

    def attach_to_session(self, session: Session) -> None:
        with suppress(AttributeError):  # These attributes are private: boto3 has no public hook.
            provider = session.get_component("credential_provider").get_provider("iam-role")
            http_session = provider._role_fetcher._session
            self._original_send = http_session.send
            http_session.send = self._send_request
            self._has_custom_endpoint = bool(
                session.get_config_variable("ec2_metadata_service_endpoint")
            )

    def _send_request(self, request: Any) -> Any:
        try:
            response = self._original_send(request)
        except exceptions.ConnectionError:  # The default endpoint is unreachable outside AWS.
            self.has_outage |= self._has_custom_endpoint
            raise
        except exceptions.HTTPClientError:
            # In a container, the instance's hop limit can drop the response to the token's PUT.
            self.has_outage |= request.method == "GET"
            raise
        self.has_outage |= is_transient(response.status_code)
        return response


def translate_boto_error(
    uri: str, error: Exception, is_anonymous: bool, has_metadata_outage: bool
) -> StorageError:
    """Return the `StorageError` for `error`, which boto3 raised during a request for `uri`."""
    if isinstance(error, exceptions.ClientError):
        return _translate_client_error(uri, error, is_anonymous, has_metadata_outage)
    if isinstance(error, _CONNECTION_ERRORS):
        return _translate_connection_error(uri, error)
    # boto3 does not wrap every error that occurs while a response body is read.
    if isinstance(error, urllib3.exceptions.HTTPError):
        return OutageError(uri, f"the bucket does not respond ({type(error).__name__})")
    # A proxy in front of an unavailable server returns a response that cannot be parsed.
    if isinstance(error, ResponseParserError):
        return OutageError(uri, "the response is not a valid S3 response. Check AWS_ENDPOINT_URL")
    message = str(error).strip().rstrip(".")
    if isinstance(error, exceptions.CredentialRetrievalError | exceptions.MetadataRetrievalError):
        # The container credential provider reports the HTTP status only in the message.
        status_match = re.search(r"non 200 response \(?(\d+)", message)
        if (
            has_metadata_outage
            or "Received error" in message
            or (status_match and is_transient(int(status_match[1])))
        ):
            return CredentialsOutageError(
                uri, f"the credential service is not available ({message})"
            )
        return CredentialsError(uri, message)
    if isinstance(error, exceptions.SSOError | exceptions.TokenRetrievalError):
        return CredentialsError(uri, f"{message}. Run `aws sso login`")
    if isinstance(error, RuntimeError) and "expired" in message:
        return CredentialsError(uri, _EXPIRED_MESSAGE)
    if isinstance(error, ValueError) and "endpoint" in message:
        return StorageError(uri, f"{message}. Set AWS_ENDPOINT_URL to an absolute URL")
    return StorageError(uri, message)


def _translate_client_error(
    uri: str, error: exceptions.ClientError, is_anonymous: bool, has_metadata_outage: bool
) -> StorageError:
    code, message = (error.response["Error"].get(key) or "" for key in ("Code", "Message"))
    status = error.response["ResponseMetadata"]["HTTPStatusCode"]
    detail = ": ".join(filter(None, (code, message.rstrip(".")))) or f"HTTP {status}"
    if error.operation_name not in _S3_OPERATIONS:
        if is_transient(status) or code in ("Throttling", "IDPCommunicationError"):
            cause = f"the credential service is not available ({detail})"
            return CredentialsOutageError(uri, cause)
        cause = f"the role cannot be assumed ({detail}). Check the profile and the role's policy"
        return CredentialsError(uri, cause)
    if code in _MESSAGES_BY_CODE:
        return StorageError(uri, _MESSAGES_BY_CODE[code])
    if code in _CREDENTIAL_MESSAGES_BY_CODE:
        return CredentialsError(uri, _CREDENTIAL_MESSAGES_BY_CODE[code])
    if status not in (401, 403):
        return build_http_error(uri, 408 if code in _INTERRUPTED_UPLOAD_CODES else status, detail)
    if is_anonymous and has_metadata_outage:
        cause = (
            f"the instance's credential service is not available. Outside AWS: {_LOGIN_INSTRUCTION}"
        )
        return CredentialsOutageError(uri, cause)
    if is_anonymous:
        return MissingCredentialsError(
            uri, f"access requires credentials, and none were found. {_LOGIN_INSTRUCTION}"
        )
    cause = f"access was denied ({detail}). Check which actions the credentials' policy allows"
    if code == "AccessDenied" and "not authorized" not in message:
        # A requester-pays bucket returns only this generic error if RequestPayer is not set.
        cause += "; a requester-pays bucket also needs AWS_REQUEST_PAYER=requester, which bills you"
    return AccessDeniedError(uri, cause)


def _translate_connection_error(uri: str, error: exceptions.BotoCoreError) -> StorageError:
    url = urlsplit(error.kwargs.get("endpoint_url") or "")
    server = f"{url.scheme}://{url.netloc}" if url.netloc else "the bucket"
    if isinstance(error, exceptions.SSLError):
        if match := re.search(r"certificate verify failed: ([^(]+)", str(error)):
            cause = f"the certificate of {server} is not trusted ({match[1].strip('. ')})"
            return StorageError(uri, f"{cause}. Check the endpoint, or set AWS_CA_BUNDLE")
        if re.search(r"\[Errno (2|13|21)\]|\[X509", str(error)):
            return StorageError(uri, "AWS_CA_BUNDLE is not a readable file of certificates")
        if re.search(
            "WRONG_VERSION_NUMBER|record layer failure", str(error)
        ) and _is_handshake_error(error):
            return StorageError(uri, f"{server} does not support HTTPS. Check AWS_ENDPOINT_URL")
    return OutageError(uri, f"{server} does not respond ({type(error).__name__})")


def _is_handshake_error(error: BaseException | None) -> bool:
    """Return whether `error` was raised during the TLS handshake.

    The message alone is not sufficient, because a corrupt response produces the same text.
    """
    while error:
        stack_frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_code.co_name == "do_handshake" for frame, _ in stack_frames):
            return True
        error = error.__cause__ or error.__context__
    return False
