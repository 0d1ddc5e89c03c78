"""`uvos view`: serve the review page for a mask table."""

import socket
from contextlib import closing, suppress

import click

from uvos_stream.cli.options import token_option
from uvos_stream.errors import UsageError

DEFAULT_PORT = 8001


@click.command("view")
@click.argument("out")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), help=f"[default: {DEFAULT_PORT}, or any free port]"
)
@click.option("--root", metavar="PREFIX", help="The location of the videos, if they have moved.")
@click.option(
    "--allow-host",
    "hosts",
    metavar="NAME",
    multiple=True,
    help="A host name to accept, such as that of a reverse proxy. Repeatable.",
)
@token_option
def view_table(
    out: str,
    host: str,
    port: int | None,
    root: str | None,
    hosts: tuple[str, ...],
    token: str | None,
) -> None:
    """Browse, watch, correct and export a mask table, in the browser."""
    import uvicorn

    from uvos_stream.masks.reader import MaskTable
    from uvos_stream.review.api import build_api
    from uvos_stream.review.state import ReviewState
    from uvos_stream.web.guard import AccessSettings, Token

    table = MaskTable(out, root=root)
    access_token = Token.from_host(host, token)
    with _create_listener(host, port) as listener, closing(ReviewState(table)) as review:
        api = build_api(review, AccessSettings(hosts=hosts), access_token)
        click.echo(
            access_token.format_startup_message(host, listener.getsockname()[1], token), err=True
        )
        with suppress(KeyboardInterrupt):
            uvicorn.Server(uvicorn.Config(api, log_level="warning", ws="none")).run([listener])


def _create_listener(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, DEFAULT_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return _create_listener(host, 0)
        raise UsageError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port."
        ) from error
