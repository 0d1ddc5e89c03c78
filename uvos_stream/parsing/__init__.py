"""Strict, size-limited parsers for user-supplied text: YAML, JSON and durations."""
