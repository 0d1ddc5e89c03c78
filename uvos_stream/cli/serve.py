"""`uvos serve`: run the live server."""

import os
import time
from contextlib import suppress

import click

from uvos_stream.cli.options import (
    add_settings_options,
    address_option,
    build_overrides,
    token_option,
)

# These suppress Ray's internal deprecation warnings, and its warning about a replica that takes
# more than 0.1 s to respond to a queue length probe.
RAY_WARNING_VARIABLES = {
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
}


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8000, show_default=True, type=click.IntRange(1, 65535))
@click.option("--out", metavar="URI", help="Record all rows in this directory or bucket.")
@click.option(
    "--allow-camera",
    metavar="HOST",
    multiple=True,
    help="Allow requests to pull RTSP from this HOST, HOST:PORT or network. Repeatable.",
)
@token_option
@add_settings_options
@address_option
def serve_streams(
    host: str,
    port: int,
    out: str | None,
    allow_camera: tuple[str, ...],
    token: str | None,
    model: str | None,
    preset: str | None,
    find: str | None,
    config: str | None,
    override_pairs: tuple[str, ...],
    address: str | None,
) -> None:
    """Segment live streams: over a WebSocket, from RTSP cameras, or in the browser."""
    from uvos_stream.extras import require_extra
    from uvos_stream.live.server.settings import ServeSettings

    named_options = {"record.out": out, "cameras.allow": allow_camera or None, "find": find}
    settings = ServeSettings.from_layers(
        config, build_overrides(override_pairs, model=model, preset=preset, **named_options)
    )
    require_extra("Live streaming", "serve", "websockets")
    for variable, value in RAY_WARNING_VARIABLES.items():
        os.environ.setdefault(variable, value)

    from uvos_stream.actors.live.server import run_server
    from uvos_stream.web.guard import Token

    access_token = Token.from_host(host, token)
    click.echo("Starting…", err=True)
    with (
        suppress(KeyboardInterrupt, SystemExit),
        run_server(settings, host, port, access_token, address),
    ):
        click.echo(access_token.format_startup_message(host, port, token), err=True)
        while True:
            time.sleep(60)
