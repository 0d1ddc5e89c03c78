"""`uvos segment`: run a batch job."""

import logging
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from uvos_stream.cli.options import (
    add_settings_options,
    address_option,
    build_overrides,
    create_file_option,
)

_INTERRUPTED_EXIT_CODE = 130


@click.command("segment")
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@click.option(
    "--out", required=True, metavar="URI", help="The mask table: a directory or a bucket."
)
@add_settings_options
@create_file_option(
    "--hints", "A JSON list of points, boxes and masks that select objects to track."
)
@click.option(
    "--point",
    "points",
    multiple=True,
    metavar="X,Y[@SECONDS]",
    help="Track the object at this point. Repeatable.",
)
@click.option(
    "--box",
    "boxes",
    multiple=True,
    metavar="X,Y,W,H[@SECONDS]",
    help="Track the object in this box. Repeatable.",
)
@click.option("--fps", type=float, metavar="N", help="Sample N frames per second.  [default: all]")
@click.option("--start", metavar="TIME", help="Start at this time, in seconds or MM:SS.")
@click.option("--end", metavar="TIME", help="Stop before this time.")
@create_file_option("--from-list", "A file with an input on each line.")
@click.option(
    "--root",
    metavar="PREFIX",
    help="Store video names relative to this prefix, so they can be moved.",
)
@address_option
@click.option("--gpus", type=int, metavar="N", help="Use at most N GPUs.  [default: all]")
@click.option("--overwrite", is_flag=True, help="Replace these inputs' rows that no longer match.")
@click.option(
    "--dry-run", is_flag=True, help="List the inputs that would be segmented, skipped or rejected."
)
@click.option(
    "--allow-bad-inputs",
    is_flag=True,
    help="Exit 0 if the job ran to completion, even if some inputs failed.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def segment_videos(
    inputs: tuple[str, ...],
    override_pairs: tuple[str, ...],
    allow_bad_inputs: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Segment videos into a mask table. Run it again to resume.

    An INPUT is a video, a directory, a glob, a frame directory, or an s3:// or gs:// object or
    prefix.

    \b
    Exit 0: all done.
    Exit 1: some input failed or is incomplete; the summary names it.
    Exit 2: invalid usage or settings; nothing was started.
    """
    from tqdm.contrib.logging import logging_redirect_tqdm

    from uvos_stream.batch import JobInterrupted, segment
    from uvos_stream.job.hint_file import parse_hint_options, read_hints

    if option_hints := parse_hint_options(options.pop("points"), options.pop("boxes")):
        file_hints = read_hints(options["hints"]) if options["hints"] else []
        options["hints"] = [*file_hints, *option_hints]
    try:
        # Ray prints long reports to stdout when an actor or a node dies. The job logs one line.
        with (
            Path(os.devnull).open("w") as null_file,
            redirect_stdout(null_file),
            logging_redirect_tqdm([logging.getLogger("uvos_stream")]),
        ):
            summary = segment(
                inputs, settings=build_overrides(override_pairs), progress=True, **options
            )
        exit_code = int(bool(summary.stopped)) if allow_bad_inputs else summary.exit_code
    except JobInterrupted as interruption:
        summary = interruption.summary
        exit_code = _INTERRUPTED_EXIT_CODE
    click.echo(summary.to_json() if as_json else str(summary))
    if summary.stopped:
        click.echo(f"uvos: {summary.stopped}", err=True)
    sys.exit(exit_code)
