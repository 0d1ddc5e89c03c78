"""The errors that a user can cause. The `uvos` command prints their message with no traceback."""


class UvosError(Exception):
    """The base class of this package's errors, raised when started work cannot be finished.

    Attributes:
        exit_code: The status with which the `uvos` command exits on this error.

    Example:
        >>> import uvos_stream as uvos
        >>> try:
        ...     uvos.Segmenter(preset="quick")
        ... except uvos.UvosError as error:
        ...     print(type(error).__name__)
        UsageError
    """

    exit_code = 1


class UsageError(UvosError):
    """Raised for invalid arguments, settings or credentials, before any work has started.

    Example:
        >>> import uvos_stream as uvos
        >>> try:
        ...     uvos.segment("clip.mp4", "new-masks", preset="quick")
        ... except uvos.UsageError as error:
        ...     print(error.exit_code, error)
        2 Unknown preset quick. Choose one of: fast, balanced, best.
    """

    exit_code = 2


class InputError(UvosError):
    """Raised when one input cannot be read, in whole or in part. Other inputs are not affected.

    `segment` does not raise it, and lists the input in `Summary.problems` instead.

    Example:
        >>> import uvos_stream as uvos
        >>> try:
        ...     uvos.Segmenter().segment(b"not an image")
        ... except uvos.InputError as error:
        ...     print(error)
        Frame 0: ...
    """
