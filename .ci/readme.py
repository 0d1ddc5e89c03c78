"""Runs the README's `uvos` commands and Python blocks, in order, in a temporary directory.

A block after the line `<!-- not run -->` is skipped, because it needs a bucket, a cluster or data.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"(<!-- not run -->\s*)?^```(sh|bash|console|python)\n(.*?)^```", re.M | re.S)
COMMAND = re.compile(r"^(?:\$ )?(?:\.venv/bin/)?(uvos .*)$", re.M)


def iter_commands(readme):
    for skip_marker, language, block in BLOCK.findall(readme):
        if skip_marker:
            continue
        if language == "python":
            yield [sys.executable, "-c", block]
        else:
            yield from (
                ["bash", "-ec", line] for line in COMMAND.findall(block.replace("\\\n", " "))
            )


def main():
    commands = list(iter_commands((ROOT / "README.md").read_text()))
    if not commands:
        sys.exit("README.md contains no command to run.")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as directory:
        for name in ("uvos_stream", "configs"):
            Path(directory, name).symlink_to(ROOT / name)
        for command in commands:
            print(f"$ {command[-1]}", flush=True)
            subprocess.run(
                command, cwd=directory, env=os.environ | {"PATH": path}, check=True, timeout=300
            )


if __name__ == "__main__":
    main()
