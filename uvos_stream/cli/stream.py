"""`uvos stream`: send frames to a live server."""

import json
import signal
import sys
from collections import Counter
from contextlib import closing, suppress

import click

from uvos_stream.errors import UvosError


@click.command("stream")
@click.argument("source")
@click.option("--server", metavar="URL", default="http://127.0.0.1:8000", show_default=True)
@click.option("--out", metavar="URI", help="Record the rows in this directory or bucket.")
@click.option("--name", help="The stream's name in its rows.  [default: from SOURCE]")
@click.option("--token", envvar="UVOS_TOKEN", show_envvar=True, help="The server's token.")
def stream_video(
    source: str, server: str, out: str | None, name: str | None, token: str | None
) -> None:
    """Send a video, a webcam (0) or an rtsp:// address to `uvos serve`.

    Each reply is printed as a line of JSON, unless standard output is a terminal.
    """
    from tqdm import tqdm

    from uvos_stream.live.feed import stream

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    counts: Counter[str] = Counter()
    first_error = ""
    replies = stream(source, server, name=name, token=token, out=out)
    with (
        suppress(KeyboardInterrupt),
        closing(replies),
        tqdm(unit=" frames", disable=None) as progress_bar,
    ):
        for reply in replies:
            counts[next((key for key in ("error", "dropped") if key in reply), "rows")] += 1
            if "error" in reply and not first_error:
                first_error = reply["error"]
                progress_bar.write(first_error, sys.stderr)
            if "area" in reply:
                area_fraction = reply["area"] / (reply["height"] * reply["width"])
                progress_bar.set_postfix_str(
                    f"subjects on {area_fraction:.1%} of the frame", refresh=False
                )
            progress_bar.update()
            if not sys.stdout.isatty():
                click.echo(json.dumps(reply))
    destination_text = f" in {out}" if out else ""
    click.echo(
        f"{counts['rows']} rows{destination_text}; {counts['dropped']} frames dropped.", err=True
    )
    if first_error:
        raise UvosError(f"The server rejected {counts['error']} frames. {first_error}")
