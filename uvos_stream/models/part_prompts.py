"""Detection of text prompts that name object parts. `--find` can match only whole objects."""

import re
from collections.abc import Iterable

from uvos_stream.errors import UsageError

_PART_PATTERNS = {
    "person": (
        r"face|head|eye|mouth|lip|nose|ear|hair|beard|skin|hand|finger|arm|leg|foot|feet|torso"
        r"|tattoo|name ?(?:tag|badge)|visage|gesicht(?:er)?|cara|rostro|rosto|人?脸|顔|лицо|лица"
    ),
    "vehicle": (
        r"(?:licen[cs]e|number|registration|car|vehicle)[ _-]?plate|windscreen|windshield"
        r"|headlight|bumper|kennzeichen|nummernschild|车牌"
    ),
}
"""A regular expression for the names of an object's parts, by the name of the object."""


def find_parent_object(text_prompt: str) -> str | None:
    """Return the name of the object that `text_prompt` is a part of, or None if it is not a part.

    Only the last noun before any preposition is tested, so a part may occur in the description of
    a whole object.

    Example:
        >>> from uvos_stream.models.part_prompts import find_parent_object
        >>> list(map(find_parent_object, ["Human faces", "face of a child", "number plate"]))
        ['person', 'person', 'vehicle']
        >>> list(map(find_parent_object, ["man with long hair", "hand truck", "bear"]))
        [None, None, None]
    """
    phrase = re.sub(r"^(?:an?|the|all) ", "", text_prompt.lower())
    noun_phrase = re.split(r" (?:of|with|without|in|on|at|who|whose|that|\w+ing) ", phrase)[0]
    for parent_object, pattern in _PART_PATTERNS.items():
        if re.search(rf"(?:^|[ _-])(?:{pattern})s?$", noun_phrase):
            return parent_object
    return None


def validate_text_prompts(text_prompts: Iterable[str]) -> None:
    """Raise a `UsageError` if any of `text_prompts` names a part of an object."""
    for text_prompt in text_prompts:
        if parent_object := find_parent_object(text_prompt):
            raise UsageError(
                f"--find matches whole objects, and {text_prompt!r} is a part. Name the object "
                f"that it belongs to, as in --find {parent_object}: its mask covers the part too."
            )
