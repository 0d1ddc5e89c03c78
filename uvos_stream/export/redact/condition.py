"""Splits a `--where` condition into its effect on frames and its effect on subjects.

A condition is a tree of AND, OR and NOT. For each effect, the terms that do not concern it are
replaced by the constant that makes the condition most inclusive. So a term on frames never
exempts a subject, and a term on subjects never drops a frame.
"""

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import duckdb

_IDENTITY_COLUMNS = "video, id, label"
_SUBJECT_COLUMNS = "rle, area, bbox, score"
"""The columns of `masks` that refer to the subject in a condition that names `id` or `label`."""


@dataclass(frozen=True, slots=True)
class SplitCondition:
    frames: str
    """A SQL condition on `masks` and `videos` that selects the frames to write."""
    subjects: str
    """A SQL condition on `video`, `id` and `label` that selects the subjects to hide."""


def split_condition(database: duckdb.DuckDBPyConnection, where: str) -> SplitCondition:
    """Split a valid `where` that names `id` or `label`. `database` must have the table's views."""
    query_literal = duckdb.ConstantExpression(f"SELECT {where}")
    serialised_rows = database.sql(f"SELECT json_serialize_sql({query_literal})").fetchall()
    statement = json.loads(serialised_rows[0][0])
    root = {"type": "CONJUNCTION_AND", "children": _get_select_list(statement).copy()}
    identities = database.sql(f"SELECT {_IDENTITY_COLUMNS} FROM subject_masks")
    frames = database.sql(
        f"SELECT masks.* EXCLUDE ({_SUBJECT_COLUMNS}), videos.* EXCLUDE (video) "
        "FROM videos JOIN masks USING (video)"
    )

    @cache
    def format_term(term_json: str) -> str:
        term_statement = copy.deepcopy(statement)
        _get_select_list(term_statement)[:] = [json.loads(term_json) | {"alias": ""}]
        json_literal = duckdb.ConstantExpression(json.dumps(term_statement))
        query = f"SELECT json_deserialize_sql({json_literal})"
        return database.sql(query).fetchall()[0][0].removeprefix("SELECT ")

    def restrict_condition(relation: duckdb.DuckDBPyRelation) -> str:
        def bind_term(term: dict[str, Any]) -> str | None:
            sql = format_term(json.dumps(term))
            with suppress(duckdb.BinderException):
                relation.filter(sql)
                return sql
            return None

        return _format_node(root, bind_term, is_negated=False)

    return SplitCondition(
        restrict_condition(frames), restrict_condition(identities.set_alias("subject_masks"))
    )


def _format_node(
    node: dict[str, Any], bind_term: Callable[[dict[str, Any]], str | None], is_negated: bool
) -> str:
    """Return the SQL of `node`, with a constant for each term that `bind_term` rejects."""
    match node["type"]:
        case "OPERATOR_NOT":
            return f"(NOT {_format_node(node['children'][0], bind_term, not is_negated)})"
        case "CONJUNCTION_AND" | "CONJUNCTION_OR":
            operator = f" {node['type'].removeprefix('CONJUNCTION_')} "
            terms = (_format_node(child, bind_term, is_negated) for child in node["children"])
            return f"({operator.join(terms)})"
    return f"({bind_term(node) or not is_negated})"


def _get_select_list(statement: dict[str, Any]) -> list[dict[str, Any]]:
    return statement["statements"][0]["node"]["select_list"]
