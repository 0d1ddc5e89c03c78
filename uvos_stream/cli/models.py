"""`uvos models`: list and download the shipped models."""

import click


@click.group("models")
def manage_models() -> None:
    """List the shipped models, or download their files for offline use."""


@manage_models.command("list")
def list_models() -> None:
    """List each model with its presets, its encoder and the encoder's download status."""
    from uvos_stream.models.file import SHIPPED_MODELS, find_model
    from uvos_stream.models.hub import DINOV2, SAM, SIGLIP
    from uvos_stream.settings import PRESETS

    click.echo(f"{'model':7}{'presets':22}{'hash':14}{'downloaded':12}encoder")
    for name in SHIPPED_MODELS:
        model = find_model(name)
        encoder = model.architecture.encoder
        download_status = "yes" if DINOV2[encoder].is_downloaded else "no"
        row = f"{name:7}{', '.join(PRESETS):22}{model.weights_hash[:12]:14}{download_status:12}"
        click.echo(row + DINOV2[encoder].repository)
    for purpose, hub_model in (("hints", SAM), ("words", SIGLIP)):
        download_status = "yes" if hub_model.is_downloaded else "no"
        size = f"{hub_model.size_mb:,} MB"
        click.echo(
            f"{purpose:7}{size:22}{hub_model.sha256[:12]:14}{download_status:12}{hub_model.repository}"
        )


@manage_models.command("download")
@click.argument("names", nargs=-1)
@click.option(
    "--all",
    "include_prompt_models",
    is_flag=True,
    help="Include the models for hints and text prompts (1.7 GB).",
)
def download_models(names: tuple[str, ...], include_prompt_models: bool) -> None:
    """Download and compile the models NAMES, by default every shipped model and preset."""
    from uvos_stream.models.file import SHIPPED_MODELS, find_model
    from uvos_stream.models.hub import SAM, SIGLIP, fetch_encoder_weights
    from uvos_stream.models.load import prepare_model, prepare_sam
    from uvos_stream.models.text_matcher import prepare_text_prompts
    from uvos_stream.settings import Settings

    for model in map(find_model, names or SHIPPED_MODELS):
        # Fetch the weights even if the graph is compiled, because users copy this cache.
        if model.architecture.has_frozen_encoder:
            fetch_encoder_weights(model.architecture.encoder)
        prepare_model(model, Settings())
    if include_prompt_models:
        SAM.fetch_snapshot()
        SIGLIP.fetch_snapshot()
        prepare_sam(Settings())
        prepare_text_prompts([])
    ready_names = [
        *(names or SHIPPED_MODELS),
        *(("hints", "words") if include_prompt_models else ()),
    ]
    click.echo(f"Ready to run offline: {', '.join(ready_names)}.", err=True)
