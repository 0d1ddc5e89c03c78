"""The command `python -m pseudo_labels DATA FOOTAGE`."""

import os
from pathlib import Path

import click

from pseudo_labels.assemble import assemble_stills, assemble_videos
from pseudo_labels.choices import read_selections
from pseudo_labels.label import label_stills, label_videos
from pseudo_labels.layout import DataLayout
from uvos_stream.errors import UvosError

STEPS = ("label-videos", "label-stills", "assemble-videos", "assemble-stills")
DIRECTORY_TYPE = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command()
@click.argument("data", type=DIRECTORY_TYPE)
@click.argument("footage", type=DIRECTORY_TYPE)
@click.option(
    "--step", "steps", multiple=True, default=STEPS, type=click.Choice(STEPS), help="[default: all]"
)
@click.option(
    "--video", "videos", multiple=True, help="Label these videos instead of those in choices.yaml."
)
@click.option(
    "--jobs",
    default=min(os.cpu_count() or 1, 8),
    help="The number of single-threaded worker processes.",
)
def main(data: Path, footage: Path, steps: list[str], videos: list[str], jobs: int) -> None:
    """Write raw pseudo-labels to DATA/labels, and the training dataset to DATA/taught.

    DATA contains DUTS-TR/, DAVIS/ and COCO datasets. FOOTAGE contains everyday/, cameras/,
    scenery/, davis16/train/ and davis17/unlabelled/. An interrupted run resumes.
    """
    layout = DataLayout(data, footage)
    try:
        if "label-videos" in steps:
            label_videos(layout, videos or list(read_selections()), jobs)
        if "label-stills" in steps:
            label_stills(layout, jobs)
        if "assemble-videos" in steps:
            assemble_videos(layout)
        if "assemble-stills" in steps:
            assemble_stills(layout)
    except UvosError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
