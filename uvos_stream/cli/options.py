"""The options that several commands share."""

from collections.abc import Callable, Iterable
from typing import Any

import click


def create_file_option[F: Callable[..., Any]](name: str, help_text: str) -> Callable[[F], F]:
    """Create an option that takes one file. Click would ignore all but the last if repeated."""
    return click.option(
        name, metavar="FILE", multiple=True, callback=_get_single_value, help=help_text
    )


def _get_single_value(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> str | None:
    if len(set(values)) > 1:
        raise click.BadParameter(f"it takes one file, but got {', '.join(values)}.")
    return values[0] if values else None


set_option = click.option(
    "--set",
    "override_pairs",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override one setting. Repeatable.",
)
address_option = click.option(
    "--address",
    metavar="RAY_ADDRESS",
    help="The Ray cluster to join.  [default: $RAY_ADDRESS, or a private local one]",
)
token_option = click.option(
    "--token",
    envvar="UVOS_TOKEN",
    show_envvar=True,
    help="The secret that clients must send. On a non-loopback host, the default is random.",
)
_SETTINGS_OPTIONS = (
    click.option("--model", metavar="rgbl|manet|FILE", help="The model.  [default: rgbl]"),
    click.option(
        "--preset",
        metavar="fast|balanced|best",
        help="The trade-off between speed and accuracy.  [default: balanced]",
    ),
    click.option(
        "--find",
        metavar="PROMPTS",
        multiple=True,
        callback=lambda context, option, values: ",".join(values) if values else None,
        help='Segment only matches of these text prompts, as in "person, deer". Repeatable.',
    ),
    create_file_option("--config", "A YAML file of settings."),
    set_option,
)


def add_settings_options[F: Callable[..., Any]](command: F) -> F:
    """Add `--model`, `--preset`, `--find`, `--config` and `--set` to `command`."""
    for option in reversed(_SETTINGS_OPTIONS):
        command = option(command)
    return command


def build_overrides(override_pairs: Iterable[str], **named_options: Any) -> dict[str, Any]:
    """Return the top layer of settings: the `--set` pairs, then the non-None `named_options`.

    >>> build_overrides(["crf.backend=none"], model=None, preset="fast")
    {'crf.backend': 'none', 'preset': 'fast'}
    """
    from uvos_stream.config import parse_overrides

    named_overrides = {key: value for key, value in named_options.items() if value is not None}
    return parse_overrides(override_pairs) | named_overrides
