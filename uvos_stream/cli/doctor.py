"""`uvos doctor`: check the installation, and the connection to a cluster or a bucket."""

import os
import platform
import sys
from collections.abc import Callable
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

from uvos_stream.cli.options import add_settings_options, address_option, build_overrides
from uvos_stream.errors import UsageError, UvosError

if TYPE_CHECKING:
    from uvos_stream.settings import Settings

_PACKAGES = ("ray", "torch", "onnxruntime", "av", "pyarrow", "duckdb")
_EXTRA_MODULES = {"dense": "pydensecrf", "serve": "websockets", "train": "tensorboard"}


@click.command("doctor")
@click.option(
    "--bucket", "buckets", multiple=True, metavar="URI", help="A bucket to check. Repeatable."
)
@address_option
@add_settings_options
def check_installation(
    buckets: tuple[str, ...],
    address: str | None,
    model: str | None,
    preset: str | None,
    find: str | None,
    config: str | None,
    override_pairs: tuple[str, ...],
) -> None:
    """Check the installation, and optionally a cluster or a bucket.

    It downloads and writes nothing, and exits 1 if a check fails.
    """
    from uvos_stream.settings import Settings

    settings = Settings.from_layers(
        config, build_overrides(override_pairs, model=model, preset=preset, find=find)
    )
    checks: list[tuple[str, Callable[[], str]]] = [
        ("uvos-stream", _describe_system),
        ("libraries", _describe_libraries),
        ("extras", _describe_extras),
        ("device", partial(_check_device, settings)),
        ("model", partial(_check_model, settings)),
        ("encoder", partial(_check_encoder, settings)),
        ("CPU graphs", partial(_check_graph_cache, settings)),
        ("cluster", partial(_check_cluster, address)),
        *(("bucket", partial(_check_bucket, uri)) for uri in buckets),
    ]
    has_failed = False
    for name, run_check in checks:
        try:
            click.echo(f"ok    {name:<12}{run_check()}")
        except (UvosError, ImportError, OSError) as error:
            click.echo(f"FAIL  {name:<12}{error}")
            has_failed = True
    sys.exit(int(has_failed))


def _describe_system() -> str:
    system = f"{platform.system()} {platform.machine()}"
    return f"{metadata.version('uvos-stream')}, Python {platform.python_version()}, {system}"


def _describe_libraries() -> str:
    import av

    versions = (f"{name} {metadata.version(name)}" for name in _PACKAGES)
    return ", ".join([*versions, f"FFmpeg {av.ffmpeg_version_info}"])


def _describe_extras() -> str:
    return "; ".join(
        extra if find_spec(module) else f'no {extra} (pip install ".[{extra}]")'
        for extra, module in _EXTRA_MODULES.items()
    )


def _check_device(settings: Settings) -> str:
    from uvos_stream.actors.cluster import count_usable_cores
    from uvos_stream.models.load import get_gpu_error, has_gpu, resolve_device

    device = "cuda" if settings.device == "auto" and has_gpu() else resolve_device(settings.device)
    if device == "cpu":
        return f"cpu, {count_usable_cores()} cores: ONNX Runtime, with the encoder in int8"
    if gpu_error := get_gpu_error(device):
        raise UsageError(f"torch cannot run a kernel on {device}: {gpu_error}.")
    return f"{device}: torch, in half precision. A test kernel ran."


def _check_model(settings: Settings) -> str:
    from uvos_stream.models.file import find_model

    model = find_model(settings.model)
    return f"{model.name} ({model.digest[:12]})"


def _check_encoder(settings: Settings) -> str:
    from huggingface_hub import constants

    from uvos_stream.models.file import find_model
    from uvos_stream.models.hub import DINOV2, fetch_encoder_weights

    architecture = find_model(settings.model).architecture
    if not architecture.has_frozen_encoder:
        return "in the model file"
    repository = DINOV2[architecture.encoder].repository
    if not DINOV2[architecture.encoder].is_downloaded:
        return f"{repository} is not in {constants.HF_HOME} yet: the first run downloads it"
    fetch_encoder_weights(architecture.encoder)  # Verifies the checksum.
    return f"{repository} is in {constants.HF_HOME}"


def _check_graph_cache(settings: Settings) -> str:
    from uvos_stream.models.file import find_model
    from uvos_stream.models.onnx_cache import get_graph_paths
    from uvos_stream.storage.cache import get_cache_directory

    cache_directory = get_cache_directory()
    if all(path.exists() for path in get_graph_paths(find_model(settings.model)).values()):
        return f"compiled, in {cache_directory}"
    existing_ancestor = next(
        path for path in (cache_directory, *cache_directory.parents) if path.exists()
    )
    if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)):
        raise UsageError(
            f"Cannot write the cache {cache_directory}. Set XDG_CACHE_HOME to a writable directory."
        )
    return f"not in {cache_directory} yet: the first run on a CPU compiles them"


def _check_cluster(address: str | None) -> str:
    from uvos_stream.actors.cluster import describe_cluster

    return describe_cluster(address)


def _check_bucket(location: str) -> str:
    from uvos_stream.storage.files import check_bucket
    from uvos_stream.storage.uri import is_bucket, normalise_uri

    uri = normalise_uri(location)
    if not is_bucket(uri):
        raise UsageError(f"{location} is not an s3:// or gs:// URI.")
    check_bucket(uri, retry_timeout_s=2)
    return f"{uri} is reachable, and accepts the credentials"
