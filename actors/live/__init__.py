"""The live server on Ray Serve: one gateway, and model replicas that segment the streams."""

import ray

from uvos_stream.errors import UsageError

if tuple(map(int, ray.__version__.split(".")[:2])) < (2, 61):
    raise UsageError(
        f'Live streams need Ray 2.61 or later, not {ray.__version__}: pip install ".[serve]"'
    )
