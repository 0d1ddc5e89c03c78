"""Makes `python -m uvos_stream` equivalent to the `uvos` command."""

import sys

# `python -m` prepends the working directory, where a file such as av.py would shadow a library.
if not sys.flags.safe_path:
    del sys.path[0]

from uvos_stream.cli.main import main

main()
