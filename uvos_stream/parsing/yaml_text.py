"""YAML 1.2 parsing, and YAML formatting that 1.1 and 1.2 loaders read identically."""

import io
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.representer import SafeRepresenter

from uvos_stream.errors import UsageError
from uvos_stream.storage.uri import redact_credentials

MAX_BYTES = 256 * 2**10
MAX_EXPANDED_SIZE = 2 * MAX_BYTES
"""The maximum count of nodes plus characters in a document, after alias expansion."""
MAX_DEPTH = 32
MAX_KEY_LENGTH = 256
_DEPTH_MESSAGE = f"it is nested more than {MAX_DEPTH} levels deep"
_CJK_COMMA_PATTERN = re.compile("[\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}]")
_PLAIN_STRING_PATTERN = re.compile(
    r"(?!(?:y|n|yes|no|on|off|true|false|null)$)[a-z][\w./-]*", re.I | re.A
)


def parse_yaml(text: str, name: str) -> Any:
    """Parse `text` as one YAML document. `name` prefixes the message of any `UsageError`."""
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    yaml.composer.warn_double_anchors = False
    try:
        if (root := yaml.compose(text)) is None:
            return None
        _NodeValidator(text, name).validate_node(root)
        return yaml.constructor.construct_document(root)
    except UsageError:
        raise
    except MaxDepthExceededError:
        raise UsageError(f"{name}: {_DEPTH_MESSAGE}.") from None
    except Exception as error:  # Invalid tags and dates raise built-in exceptions.
        # The library's own message quotes the source line, which may contain a password.
        mark = getattr(error, "problem_mark", None)
        parts = filter(None, (getattr(error, key, None) for key in ("context", "problem")))
        cause = f"{', '.join(parts)} (line {mark.line + 1})" if mark else str(error)
        raise UsageError(f"{name} is not valid YAML: {redact_credentials(cause[:500])}") from None


def format_yaml(data: Any) -> str:
    """Format `data` as ASCII YAML in block style, preserving key order.

    >>> print(format_yaml({"names": ["bus", "no", "010"]}), end="")
    names:
    - bus
    - "no"
    - "010"
    """
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _PortableRepresenter
    yaml.default_flow_style = False
    yaml.allow_unicode = False
    yaml.width = MAX_BYTES
    yaml.representer.sort_base_mapping_type_on_output = False
    stream = io.StringIO()
    yaml.dump(data, stream)
    return stream.getvalue()


class _NodeValidator:
    """A validator that rejects a document that is unsafe to construct or is ambiguous."""

    def __init__(self, text: str, name: str) -> None:
        self._text = text
        self._name = name
        self._expanded_size = 0

    def validate_node(
        self, node: Node, depth: int = 1, prefix: str = "", key_lines: dict[str, int] | None = None
    ) -> None:
        """Validate `node` recursively, and raise `UsageError` at the first violation.

        `key_lines` maps each dotted key in the mappings that enclose `node` to its line number.
        """
        self._expanded_size += 1 + (len(node.value) if isinstance(node, ScalarNode) else 0)
        if self._expanded_size > MAX_EXPANDED_SIZE:
            raise self._build_error(node, f"aliases expand to over {MAX_EXPANDED_SIZE >> 10} kB")
        if depth > MAX_DEPTH:
            raise self._build_error(node, _DEPTH_MESSAGE)
        if isinstance(node, MappingNode):
            self._validate_mapping(node, depth, prefix, {} if key_lines is None else key_lines)
        elif isinstance(node, SequenceNode):
            for item in node.value:
                self.validate_node(item, depth + 1)
                if isinstance(item, ScalarNode) and not item.style:
                    self._validate_separator(item)
        elif isinstance(node, ScalarNode):
            self._validate_line_folding(node)

    def _validate_mapping(
        self, node: Node, depth: int, prefix: str, key_lines: dict[str, int]
    ) -> None:
        """Validate the entries of the mapping `node`, and reject duplicate keys.

        ruamel.yaml's check skips dotted keys and mappings with `<<`, and prints the values.
        """
        for key, value in node.value:
            self.validate_node(key, depth + 1)
            if not isinstance(key, ScalarNode) or len(key.value) > MAX_KEY_LENGTH:
                raise self._build_error(key, f"expected a key of up to {MAX_KEY_LENGTH} characters")
            dotted_key = prefix + key.value
            self._expanded_size += len(prefix)
            if dotted_key in key_lines:
                cause = (
                    f"the key {redact_credentials(dotted_key)} repeats line {key_lines[dotted_key]}"
                )
                raise self._build_error(key, cause)
            key_lines[dotted_key] = key.start_mark.line + 1
            self.validate_node(value, depth + 1, f"{dotted_key}.", key_lines)

    def _validate_separator(self, item: Node) -> None:
        if comma := _CJK_COMMA_PATTERN.search(item.value):
            cause = f"'{comma[0]}' does not separate list items. Use ',' or quote the item"
            raise self._build_error(item, cause)

    def _validate_line_folding(self, node: ScalarNode) -> None:
        """Reject a scalar `node` that spans several lines, which YAML folds into one string.

        A wrapped path or comma-separated list is unambiguous, and is allowed.
        """
        if node.style not in (None, "", ">") or re.search("[,/]", node.value):
            return
        lines = self._text[node.start_mark.index : node.end_mark.index].splitlines()
        folded_lines = [
            line.strip() for line in lines if line.strip() and line.strip() in node.value
        ]
        if len(folded_lines) > 1:
            cause = "a value continues on the next line. Separate several values with commas"
            raise self._build_error(node, cause)

    def _build_error(self, node: Node, cause: str) -> UsageError:
        return UsageError(f"{self._name}, line {node.start_mark.line + 1}: {cause}.")


class _PortableRepresenter(SafeRepresenter):
    def represent_str(self, data: str) -> ScalarNode:
        style = None if _PLAIN_STRING_PATTERN.fullmatch(data) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def represent_float(self, data: float) -> ScalarNode:
        node = super().represent_float(data)
        if "." not in node.value:  # YAML 1.1 reads 1e-05 as a string.
            node.value = node.value.replace("e", ".0e")
        return node


_PortableRepresenter.add_representer(str, _PortableRepresenter.represent_str)
_PortableRepresenter.add_representer(float, _PortableRepresenter.represent_float)
