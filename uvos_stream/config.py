"""Layered configuration: defaults, then YAML files, then `KEY=VALUE` overrides."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from uvos_stream.errors import UsageError
from uvos_stream.parsing.duration import parse_seconds
from uvos_stream.parsing.text import decode_text, read_stream
from uvos_stream.parsing.yaml_text import MAX_BYTES, parse_yaml
from uvos_stream.storage.uri import redact_credentials

CONFIGS_DIRECTORY = Path(__file__).parent / "configs"
_MIN_SIMILARITY = 0.8  # difflib's ratio when one character in five differs.
_MAX_REPORTED_ERRORS = 10

Seconds = Annotated[
    float, BeforeValidator(lambda value: parse_seconds(value) if isinstance(value, str) else value)
]
"""A number of seconds, which may be written as `MM:SS` or `HH:MM:SS`."""


class Section(BaseModel):
    """A validated, immutable group of settings."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _validate_numbers(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        """Reject booleans that pydantic coerced to numbers, and integers wider than 64 bits."""
        result = handler(value)
        if _contains_boolean(value) and not _contains_boolean(result):
            raise ValueError("expected a number, not true or false")
        if isinstance(result, int) and result.bit_length() > 64:
            raise ValueError("the number is too large")
        return result


def read_yaml(path: str | Path) -> dict[str, Any]:
    """Return the settings layer in the YAML file at `path`."""
    name = str(path)
    try:
        with Path(path).open("rb") as stream:
            data = read_stream(stream, MAX_BYTES, name)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    layer = parse_yaml(decode_text(data, name), name)
    if not isinstance(layer, dict | None):
        raise UsageError(f"{path} must contain `key: value` settings.")
    return layer or {}


def parse_overrides(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings with YAML values into a layer. Later `pairs` take precedence."""
    layer: dict[str, Any] = {}
    for pair in pairs:
        key, separator, text = pair.partition("=")
        if not separator:
            raise UsageError(f"--set takes KEY=VALUE, not {redact_credentials(pair)!r}.")
        key = key.strip()
        value = parse_yaml(text, f"The value of --set {key}")
        previous = layer.pop(key, None)  # `build_settings` applies the keys in insertion order.
        if isinstance(previous, dict) and isinstance(value, dict) and previous.keys() - value:
            raise UsageError(f"--set {key} is repeated with other keys. Combine the two mappings.")
        layer[key] = value
    return layer


def build_settings[S: Section](section: type[S], *layers: Mapping[str, Any]) -> S:
    """Merge `layers` and return them validated as a `section`. Later layers take precedence.

    Keys may be nested or dotted, as in `crf.backend`.
    """
    tree: dict[str, Any] = {}
    for layer in layers:
        for key, value in _iter_leaves(section, layer):
            *parents, name = key.split(".")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = value
    try:
        return section.model_validate(tree)
    except ValidationError as error:
        raise UsageError(f"Invalid setting. {format_validation_error(error)}.") from error


def format_validation_error(error: ValidationError) -> str:
    """Format the first errors as `dotted.key: cause`. Values are omitted: they may be secrets."""
    messages = []
    for details in error.errors(include_url=False)[:_MAX_REPORTED_ERRORS]:
        key = ".".join(part for part in details["loc"] if isinstance(part, str))
        cause = details["msg"].removeprefix("Value error, ")
        if details["type"] == "missing" and isinstance(details["loc"][-1], int):
            cause = "a list has too few values"
        if details["type"] == "string_type" and not isinstance(
            details["input"], list | dict | None
        ):
            cause += ", so put it in quotes"
        messages.append(f"{key}: {cause}" if key else cause)
    return "; ".join(dict.fromkeys(messages))


def iter_setting_keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of every setting in `section`."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from iter_setting_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def _contains_boolean(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_contains_boolean, value))
    return isinstance(value, bool | np.bool_)


def _iter_leaves(
    section: type[Section], layer: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each setting in `layer`. Unknown keys raise `UsageError`."""
    valid_keys = list(iter_setting_keys(section))
    for name, value in layer.items():
        key = f"{prefix}{name}"
        child_keys = [valid_key for valid_key in valid_keys if valid_key.startswith(f"{key}.")]
        if key in valid_keys:
            yield key, value
        elif child_keys and isinstance(value, Mapping | None):
            yield from _iter_leaves(section, value or {}, f"{key}.")
        elif child_keys:
            raise UsageError(f"{key} is a group of settings. Set one of: {', '.join(child_keys)}.")
        else:
            if isinstance(value, Mapping) and value:
                key = f"{key}.{next(iter(value))}"
            raise UsageError(f"Unknown setting {key}. {_suggest_keys(key, valid_keys)}")


def _suggest_keys(key: str, valid_keys: list[str]) -> str:
    """Return a sentence that lists the `valid_keys` similar to `key`, or else its group's keys."""
    group, _, name = key.rpartition(".")
    # Compare the group and the name separately, as a shared group makes any two long keys similar.
    similar_keys = [
        valid_key
        for valid_key in valid_keys
        if _is_similar(key, valid_key, 0.9)
        or (
            _is_similar(name, valid_key.rpartition(".")[2])
            and (not group or _is_similar(group, valid_key.rpartition(".")[0]))
        )
    ]
    similar_keys.sort(
        key=lambda valid_key: difflib.SequenceMatcher(None, key, valid_key).ratio(), reverse=True
    )
    if similar_keys := similar_keys[:1] if group else similar_keys:
        return f"Did you mean {' or '.join(similar_keys)}?"
    groups = {valid_key.rpartition(".")[0] for valid_key in valid_keys} - {""}
    if matches := difflib.get_close_matches(group or name, groups, n=1, cutoff=_MIN_SIMILARITY):
        child_keys = (
            valid_key for valid_key in valid_keys if valid_key.startswith(f"{matches[0]}.")
        )
        return f"The group {matches[0]} has: {', '.join(child_keys)}."
    top_level_keys = dict.fromkeys(valid_key.partition(".")[0] for valid_key in valid_keys)
    return f"The settings and their groups are: {', '.join(top_level_keys)}."


def _is_similar(text: str, candidate: str, min_similarity: float = _MIN_SIMILARITY) -> bool:
    return difflib.SequenceMatcher(None, text.lower(), candidate).ratio() >= min_similarity
