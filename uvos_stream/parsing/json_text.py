"""JSON parsing that rejects the duplicate keys that `json.loads` would drop."""

import json
import re
import reprlib
from collections import Counter
from typing import Any

_STRING_PATTERN = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def parse_json(data: bytes | str) -> Any:
    """Parse `data`. Raise `ValueError` for invalid JSON, a duplicate key or excessive nesting."""
    try:
        return json.loads(data, object_pairs_hook=_build_object)
    except RecursionError:
        raise ValueError("its lists or objects are nested too deeply") from None


def exceeds_value_count(text: str, max_count: int) -> bool:
    """Return True if the JSON `text` has over `max_count` keys and values, without parsing it.

    Each of them follows a comma, a colon or an opening bracket.
    """
    if text.count(",") > max_count:
        return True
    # COCO's RLE strings contain brackets and colons.
    structure = _STRING_PATTERN.sub("", text, count=max_count)
    return sum(map(structure.count, ",:[{")) > max_count


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {reprlib.repr(key)} is repeated in {reprlib.repr(result)}")
    return result
