"""The on-disk cache of compiled ONNX graphs."""

import hashlib
import pickle
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from filelock import FileLock

from uvos_stream.errors import UsageError
from uvos_stream.models.file import PROPAGATOR_PATH, ModelFile
from uvos_stream.models.hub import DINOV2, PretrainedModel
from uvos_stream.storage.cache import get_cache_directory

GRAPH_VERSION = 4
"""Increment this when a network's code changes, to invalidate the cached graphs."""


def get_graph_paths(model: ModelFile) -> dict[str, Path]:
    """Return the cache path of each graph of `model`, by graph name.

    `encoder` is the image encoder, and `encode`, `attend` and `decode` are the selection head's
    three steps. `find` is the instance head, `follow` and `refine` are the mask tracking head, and
    `propagate` is the propagator.
    """
    encoder = DINOV2.get(model.architecture.encoder)
    instance_graph_names = ("find", "follow", "refine") if model.architecture.things else ()
    return {
        "encoder": get_graph_path("encoder", encoder.sha256 if encoder else model.digest),
        **{
            name: get_graph_path(name, model.digest)
            for name in ("encode", "attend", "decode", *instance_graph_names)
        },
        "propagate": get_graph_path(
            "propagate", hashlib.sha256(PROPAGATOR_PATH.read_bytes()).hexdigest()
        ),
    }


def compile_graphs(model: ModelFile) -> dict[str, Path]:
    """Compile the graphs of `model` that are not cached, and return all paths by graph name."""
    paths = get_graph_paths(model)
    compile_missing_graphs(paths.values(), "onnx_export", model.name, stdin=pickle.dumps(model))
    return paths


def compile_missing_graphs(
    paths: Collection[Path],
    exporter: str,
    model_name: str,
    *,
    stdin: bytes = b"",
    pretrained: PretrainedModel | None = None,
) -> None:
    """Run the module `uvos_stream.models.{exporter}` unless all of `paths` exist.

    It runs in a subprocess, so that torch's memory is freed when it exits. Its argument is the
    directory of `pretrained`, and its standard output is the message of the `UsageError` that is
    raised if it fails.
    """
    if all(path.exists() for path in paths):
        return
    # Without -P, a file such as onnx.py in the working directory would be imported.
    command = [sys.executable, "-P", "-m", f"uvos_stream.models.{exporter}"]
    if pretrained:
        command.append(str(pretrained.fetch_snapshot()))
    with create_cache_lock():
        if all(path.exists() for path in paths):
            return
        result = subprocess.run(command, input=stdin, stdout=subprocess.PIPE)
    if result.returncode:
        raise UsageError(
            result.stdout.decode().strip()
            or f"Cannot compile {model_name}: the exporter exited with status {result.returncode}. "
            "It needs up to 3 GB of memory."
        )


def get_graph_path(name: str, digest: str) -> Path:
    """Return the cache path of the graph `name` for the weights with the hash `digest`."""
    return get_cache_directory() / "graphs" / f"{name}-{GRAPH_VERSION}-{digest[:24]}.onnx"


def create_cache_lock() -> FileLock:
    """Create the graph cache directory, and return the inter-process lock that guards it."""
    directory = get_cache_directory() / "graphs"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "lock").touch()
    except OSError as error:
        raise UsageError(
            f"Cannot write the cache {directory}: {error.strerror}. Set XDG_CACHE_HOME to a "
            "writable directory."
        ) from error
    return FileLock(directory / "lock")
