"""Parsing of durations in seconds or in clock notation."""

import re
import reprlib

_CLOCK_TIME_PATTERN = re.compile(r"\d+(?::[0-5]?\d){1,2}(?:\.\d*)?")


def parse_seconds(text: str) -> float:
    """Parse `text` as `SECONDS`, `MM:SS` or `HH:MM:SS`, and return the number of seconds.

    The caller validates the range.

    >>> [parse_seconds(text) for text in ("1.5", "30s", "00:30", "1:02:03.5")]
    [1.5, 30.0, 30.0, 3723.5]
    """
    text = text.strip()
    if _CLOCK_TIME_PATTERN.fullmatch(text):
        return sum(float(part) * 60**power for power, part in enumerate(text.split(":")[::-1]))
    try:
        return float(text.removesuffix("s"))
    except ValueError:
        raise ValueError(f"expected seconds, MM:SS or HH:MM:SS, not {reprlib.repr(text)}") from None
