"""The entry point, which registers the subcommands and converts errors to exit codes."""

import gc
import os
import sys

import click

from uvos_stream.cli.compact import compact_table
from uvos_stream.cli.doctor import check_installation
from uvos_stream.cli.eval import evaluate_masks
from uvos_stream.cli.export import export_table
from uvos_stream.cli.models import manage_models
from uvos_stream.cli.query import query_table
from uvos_stream.cli.segment import segment_videos
from uvos_stream.cli.serve import serve_streams
from uvos_stream.cli.stream import stream_video
from uvos_stream.cli.train import train_model
from uvos_stream.cli.view import view_table
from uvos_stream.errors import UvosError


@click.group(
    "uvos",
    commands=[
        check_installation,
        compact_table,
        evaluate_masks,
        export_table,
        manage_models,
        query_table,
        segment_videos,
        serve_streams,
        stream_video,
        train_model,
        view_table,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="uvos-stream")
def uvos() -> None:
    """Detect and track the subjects of a video, and write the masks as Parquet."""


def main() -> None:
    # Otherwise a Ray call after shutdown would auto-start a cluster on every network interface.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    # Otherwise the multiprocessing helper that tqdm starts would import from the working directory.
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        uvos(prog_name="uvos")
    except UvosError as error:
        click.echo(f"uvos: {error}", err=True)
        sys.exit(error.exit_code)
    finally:
        # Skipping the final collection saves almost a second. With torch loaded, its libraries
        # would report the uncollected objects as leaks.
        if "torch" not in sys.modules:
            gc.freeze()
