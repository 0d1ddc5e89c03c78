"""`uvos export`: convert a mask table to images, videos, data sets or reports."""

import signal
import sys
from typing import Any

import click

from uvos_stream.export.options import (
    CODECS,
    DEFAULT_VAL_SHARE,
    FORMATS,
    REDACTION_STYLES,
    CutoutOptions,
)


@click.command("export")
@click.argument("out")
@click.option(
    "--format", "output_format", type=click.Choice(FORMATS), required=True, help="See above."
)
@click.option(
    "--to", required=True, metavar="PATH", help="The output directory, or file for csv and report."
)
@click.option("--where", metavar="SQL", help="A condition on frames, videos, or `id` and `label`.")
@click.option("--root", metavar="PREFIX", help="The location of the videos, if they have moved.")
@click.option("--overwrite", is_flag=True, help="Replace files that exist.")
@click.option("--ids", is_flag=True, help="Write indexed PNGs of subject ids.")
@click.option("--polygons", is_flag=True, help="Write COCO masks as polygons, not RLE.")
@click.option(
    "--val-share",
    type=float,
    metavar="FRACTION",
    help=f"The fraction of YOLO images used for validation.  [default: {DEFAULT_VAL_SHARE}]",
)
@click.option(
    "--style", type=click.Choice(REDACTION_STYLES), help="The redaction style.  [default: blur]"
)
@click.option(
    "--codec", type=click.Choice(CODECS), help="The codec of a cutout.  [default: prores]"
)
@click.option("--feather", type=float, metavar="PIXELS", help="Soften a cutout's edge.")
@click.option(
    "--grow", type=int, metavar="PIXELS", help="Dilate a cutout's mask, or erode it if negative."
)
@click.option(
    "--background",
    metavar="COLOUR|blur|FILE",
    help="Composite a cutout over a colour, a blurred frame, an image or a video.",
)
def export_table(
    out: str,
    output_format: str,
    to: str,
    where: str | None,
    root: str | None,
    overwrite: bool,
    ids: bool,
    polygons: bool,
    val_share: float | None,
    style: str | None,
    **cutout_arguments: Any,
) -> None:
    """Export a mask table as videos, data sets or a report.

    \b
      overlay  an MP4 of each video with its masks tinted and numbered
      cutout   the subjects with a soft alpha, or on a new background
      clips    an MP4 of each appearance of a subject
      redact   each video or image with its subjects hidden
      png      masks in the DAVIS layout, NAME/00000.png
      coco     one JSON file, and the frames as JPEG
      yolo     data.yaml, train.txt, val.txt, images/ and labels/
      csv      a row for each video
      report   one HTML page of thumbnails and charts
    """
    from uvos_stream.export.run import export

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Lets SIGTERM delete temp files.
    cutout_overrides = {
        name: value for name, value in cutout_arguments.items() if value is not None
    }
    result = export(
        out,
        output_format,
        to,
        where=where,
        root=root,
        overwrite=overwrite,
        cutout_options=CutoutOptions(**cutout_overrides) if cutout_overrides else None,
        ids=ids,
        polygons=polygons,
        val_share=val_share,
        style=style,
        progress=True,
    )
    for failure in result.failures:
        click.echo(f"uvos: {failure}", err=True)
    for warning in result.warnings:
        click.echo(warning, err=True)
    if result.incomplete_count and output_format not in (
        "csv",
        "report",
    ):  # Those formats list them.
        note = f"Inputs of the table that are not done: {result.incomplete_count:,}."
        click.echo(f"{note} --format report or csv lists the causes.", err=True)
    if result.videos:
        video_count_text = f"{result.videos:,} video{'s' * (result.videos != 1)}"
        click.echo(f"Exported {video_count_text} to {result.path}", err=True)
    elif not result.failures and not where:
        click.echo(
            f"The table has no {'subjects' if output_format == 'clips' else 'rows'}.", err=True
        )
    sys.exit(1 if result.failures else 0)
