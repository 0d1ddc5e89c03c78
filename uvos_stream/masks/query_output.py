"""Serialisation of a query result as CSV or JSON."""

import csv
from typing import TextIO

from duckdb import DuckDBPyRelation

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def write_csv(result: DuckDBPyRelation, file: TextIO) -> int:
    """Write `result` to `file` as CSV, and return the number of rows.

    Text that a spreadsheet would evaluate as a formula is prefixed with `'`.

    >>> import duckdb, io
    >>> file = io.StringIO()
    >>> write_csv(duckdb.sql("SELECT '=1+1.mp4' AS video"), file), file.getvalue().split()
    (1, ['video', "'=1+1.mp4"])
    """
    # `rle` is not user input, and escaping would make it undecodable.
    text_column_flags = [
        str(sql_type) == "VARCHAR" and name != "rle"
        for name, sql_type in zip(result.columns, result.types, strict=True)
    ]
    writer = csv.writer(file)
    writer.writerow(result.columns)
    row_count = 0
    for row in result.select("COLUMNS(*)::VARCHAR").iter_rows():
        row_count += 1
        writer.writerow(
            f"'{cell}"
            if is_text and cell and cell.lstrip(" ").startswith(_FORMULA_PREFIXES)
            else cell
            for is_text, cell in zip(text_column_flags, row, strict=True)
        )
    return row_count


def write_json(result: DuckDBPyRelation, file: TextIO) -> None:
    """Write `result` to `file` as a JSON array with one object per row.

    NaN and infinity are not valid JSON, so they are written as null.

    >>> import duckdb, sys
    >>> write_json(duckdb.sql("SELECT 1 AS frame"), sys.stdout)
    [{"frame":1}]
    """
    # Columns are selected by index, because names may repeat. Casting through VARCHAR keeps the
    # shortest decimal representation of a float32.
    select_list = ", ".join(
        f"CASE WHEN isfinite(#{index}) THEN #{index}::VARCHAR::DOUBLE END "
        f"AS {_quote_identifier(name)}"
        if str(sql_type) in ("FLOAT", "DOUBLE")
        else f"#{index} AS {_quote_identifier(name)}"
        for index, (name, sql_type) in enumerate(zip(result.columns, result.types, strict=True), 1)
    )
    json_rows = result.select(select_list).set_alias("_row").select("to_json(_row)")
    prefix = "["
    for (json_row,) in json_rows.iter_rows():
        file.write(prefix + json_row)
        prefix = ",\n "
    file.write("[]\n" if prefix == "[" else "]\n")


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
