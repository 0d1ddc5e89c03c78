"""A test helper that runs `uvos view` as a subprocess."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager

from tests.live.helpers import Endpoint


@contextmanager
def run_review_server(table_uri, *options, cwd=None, command_prefix=()):
    command = [
        *command_prefix,
        sys.executable,
        "-m",
        "uvos_stream",
        "view",
        table_uri,
        "--port",
        "0",
        *options,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=cwd) as process:
        try:
            line = process.stderr.readline()
            yield Endpoint(int(re.search(r"Serving on http://127.0.0.1:(\d+)", line)[1]))
        finally:
            process.send_signal(signal.SIGINT)
        stderr = process.stderr.read()
        assert stderr == "", stderr
