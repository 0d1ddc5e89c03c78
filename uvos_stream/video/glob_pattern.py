"""Glob matching with identical semantics for local paths and bucket URIs."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile

from uvos_stream.storage.uri import get_relative_path


def is_literal(name: str) -> bool:
    """Return True if `name` contains no wildcard."""
    return not re.search(r"[*?\[]", name)


@dataclass(frozen=True)
class GlobPattern:
    """A base directory to list, and the glob components that paths below it must match.

    `**` matches any number of directories.

    >>> pattern = GlobPattern.from_uri("/data/*/cam?")
    >>> pattern.base_directory
    '/data'
    >>> pattern.matches_file("/data/may/cam1/a.mp4"), pattern.matches_file("/data/cam1/a.mp4")
    (True, False)
    """

    base_directory: str
    parts: tuple[str, ...] = ()

    @classmethod
    def from_uri(cls, uri: str) -> GlobPattern:
        parts = uri.split("/")
        literal_parts = list(takewhile(is_literal, parts))
        return cls("/".join(literal_parts) or "/", tuple(parts[len(literal_parts) :]))

    def matches_file(self, uri: str) -> bool:
        """Return True if `uri` or one of its ancestor directories matches the pattern."""
        return len(self.parts) in self._compute_match_states(uri)

    def can_match_directory(self, directory: str) -> bool:
        """Return True if any path below `directory` could match the pattern."""
        return bool(self._compute_match_states(directory))

    def _compute_match_states(self, uri: str) -> set[int]:
        """Return the NFA states after matching `uri`. A state is a count of consumed `parts`."""
        accepting_state = len(self.parts)
        states = self._skip_globstars({0})
        for name in (get_relative_path(uri, self.base_directory) or "").split("/"):
            if accepting_state in states:
                break
            states = self._skip_globstars(
                {
                    state + (self.parts[state] != "**")
                    for state in states
                    if name == self.parts[state] or fnmatchcase(name, self.parts[state])
                }
            )
        return states

    def _skip_globstars(self, states: set[int]) -> set[int]:
        """Extend and return `states` with those reached when `**` matches no directory."""
        for part_index, part in enumerate(self.parts):
            if part == "**" and part_index in states:
                states.add(part_index + 1)
        return states
