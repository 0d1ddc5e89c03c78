"""`uvos train`: train or fine-tune a model."""

from pathlib import Path

import click

from uvos_stream.cli.options import address_option, build_overrides, set_option
from uvos_stream.extras import require_extra


@click.command("train", short_help="Train a model, or fine-tune one on your footage.")
@click.argument("config")
@click.option("--data", metavar="PATH", help="The directory of labelled data.  [default: data]")
@click.option(
    "--out", metavar="URI", help="A directory or bucket for the run.  [default: runs/CONFIG]"
)
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    help="The number of data-parallel worker processes.",
)
@set_option
@address_option
def train_model(
    config: str,
    data: str | None,
    out: str | None,
    workers: int,
    override_pairs: tuple[str, ...],
    address: str | None,
) -> None:
    """Train with the recipe CONFIG, a YAML file or the name of a shipped recipe.

    Run the same command again to resume. Every run writes OUT/model.safetensors.

    \b
    uvos train configs/train/finetune.yaml --data my-clips --out runs/mine
    """
    require_extra("Training", "train", "tensorboard", "pandas")
    click.echo("Reading the recipe and the data.", err=True)
    from uvos_stream.storage.uri import join_uri
    from uvos_stream.train.checkpoint import MODEL_FILENAME
    from uvos_stream.train.job import plan_job, read_recipe

    recipe = read_recipe(config, build_overrides(override_pairs, **{"data.root": data}))
    job = plan_job(recipe, out or f"runs/{Path(config).stem}", workers)
    train_split = job.splits.train
    validation_split = job.splits.val
    train_mask_count = len({mask for sequence in train_split for mask in sequence.masks.values()})
    held_out_count = sum(len(sequence.masks) for sequence in validation_split)
    click.echo(
        f"Training on {train_mask_count} masks, with {held_out_count} held out. "
        "Starting the workers.",
        err=True,
    )

    from uvos_stream.train.launch import launch_training

    launch_training(job, workers, address)
    model_uri = join_uri(job.output_uri, MODEL_FILENAME)
    initial_model = job.start_model or job.borrow_model
    click.echo(f"The model is {model_uri}", err=True)
    if validation_split and recipe.task == "segment":
        from uvos_stream.train.score import score_model

        if initial_model:
            click.echo(f"Before: {score_model(initial_model.name, validation_split)}.", err=True)
        click.echo(f"After:  {score_model(model_uri, validation_split)}.", err=True)
