"""Checks for the package's optional dependencies."""

from importlib.util import find_spec

from uvos_stream.errors import UsageError


def require_extra(feature: str, extra: str, *modules: str, command_prefix: str = "") -> None:
    """Raise `UsageError` unless all `modules` are installed.

    The message names `feature` and the command that installs `extra`, after `command_prefix`.
    """
    if not all(map(find_spec, modules)):
        raise UsageError(
            f"{feature} needs an optional dependency. In a clone, run: "
            f'{command_prefix}pip install ".[{extra}]"'
        )
