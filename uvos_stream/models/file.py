"""The model file format: safetensors, with the architecture and encoder checksum as metadata."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError, deserialize

from uvos_stream.errors import UsageError
from uvos_stream.models.architecture import Architecture
from uvos_stream.models.hub import DINOV2
from uvos_stream.storage import files
from uvos_stream.storage.store import NotFoundError, StorageError
from uvos_stream.storage.uri import normalise_uri

FORMAT_VERSION = 2
"""Version 1 differs only in that its architecture has no `things` field."""
SHIPPED_MODELS = ("rgbl", "manet")
WEIGHTS_DIRECTORY = Path(__file__).parent.parent / "weights"
PROPAGATOR_PATH = WEIGHTS_DIRECTORY / "carrier.safetensors"


@dataclass(frozen=True)
class ModelFile:
    """A validated model file. It holds the bytes, so that remote workers need no file access."""

    name: str
    architecture: Architecture
    content: bytes = field(repr=False)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the file."""
        return hashlib.sha256(self.content).hexdigest()

    @cached_property
    def weights_hash(self) -> str:
        """The SHA-256 of the weights that determine the masks: this file's and the propagator's."""
        return hashlib.sha256(self.content + PROPAGATOR_PATH.read_bytes()).hexdigest()


def build_model_metadata(architecture: Architecture) -> dict[str, str]:
    """Return the safetensors metadata of a model file with `architecture`."""
    metadata = {
        "uvos.format": str(FORMAT_VERSION),
        "uvos.architecture": architecture.model_dump_json(),
    }
    if architecture.has_frozen_encoder:
        metadata["uvos.encoder_sha256"] = DINOV2[architecture.encoder].sha256
    return metadata


def find_model(location: str) -> ModelFile:
    """Read and validate the model at `location`: a shipped model's name, a path or a URI.

    Safetensors files contain only data, so reading one cannot execute code.

    Raises:
        UsageError: The file is missing, unreadable, or not a model that this version supports.

    Example:
        >>> from uvos_stream.models.file import find_model
        >>> find_model("rgbl").architecture.encoder
        'dinov2-s'
    """
    uri = normalise_uri(
        WEIGHTS_DIRECTORY / f"{location}.safetensors" if location in SHIPPED_MODELS else location
    )
    try:
        content = files.read_bytes(uri)
        deserialize(content)
    except NotFoundError as error:
        raise UsageError(
            f"Model {location} was not found. Use rgbl, manet or the path of a model file."
        ) from error
    except StorageError as error:
        raise UsageError(f"Cannot read the model {error}") from error
    except SafetensorError as error:
        raise UsageError(f"{uri} is not a safetensors model file: {error}") from error
    # safetensors exposes metadata only for local files, so parse the header here. It is JSON,
    # preceded by its length as 8 little-endian bytes.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    metadata = header.get("__metadata__") or {}
    if "uvos.architecture" not in metadata:
        raise UsageError(
            f"{uri} is not a uvos-stream model: its metadata has no uvos.architecture key."
        )
    if metadata.get("uvos.format") not in ("1", str(FORMAT_VERSION)):
        raise UsageError(
            f"{uri} is in format {metadata.get('uvos.format')}, and this version reads up to "
            f"format {FORMAT_VERSION}. Upgrade uvos-stream."
        )
    try:
        architecture = Architecture.model_validate_json(metadata["uvos.architecture"])
    except ValidationError as error:
        raise UsageError(
            f"{uri} has an architecture that this version does not support: {error}"
        ) from error
    stored_sha256 = metadata.get("uvos.encoder_sha256")
    expected_sha256 = build_model_metadata(architecture).get("uvos.encoder_sha256")
    if stored_sha256 != expected_sha256:
        raise UsageError(
            f"{uri} was trained with different {architecture.encoder} weights: it has "
            f"uvos.encoder_sha256={stored_sha256}, and this version uses {expected_sha256}."
        )
    return ModelFile(uri, architecture, content)
