"""A DuckDB database over a table's views, which reads only the files that a query needs."""

import glob
import json
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
from duckdb.func import PythonUDFType
from duckdb.sqltypes import BIGINT, INTEGER, VARCHAR

from uvos_stream.errors import UsageError, UvosError
from uvos_stream.masks.format_1 import ShotIdResolver
from uvos_stream.masks.layout import ShardFile, compute_video_key, is_recording, iter_shards
from uvos_stream.masks.records import (
    VideoRecord,
    mark_outdated,
    read_job_record,
    read_record,
    read_records,
)
from uvos_stream.masks.row import ROW_SCHEMA
from uvos_stream.masks.statistics import read_statistics
from uvos_stream.masks.summary import SUMMARY_SCHEMA
from uvos_stream.masks.views import build_view_queries
from uvos_stream.masks.writer import WALL_TIME_FIELD
from uvos_stream.storage.uri import is_bucket

_MIN_BUCKET_THREADS = 8
"""The minimum number of DuckDB threads for a table in a bucket, where they are I/O-bound."""
_VIEW_QUERIES = build_view_queries(scan_rows=False)
_SUMMARY_VIEWS = {"videos", "subjects"}
_INPUT_SCHEMA = pa.schema(
    [
        ("video", pa.string()),
        ("status", pa.string()),
        ("cause", pa.string()),
        ("duration_s", pa.float64()),
    ]
)
_SQL_TYPES = {
    pa.bool_(): "BOOLEAN",
    pa.int32(): "INTEGER",
    pa.int64(): "BIGINT",
    pa.float32(): "FLOAT",
    pa.float64(): "DOUBLE",
    pa.string(): "VARCHAR",
    WALL_TIME_FIELD.type: "TIMESTAMPTZ",
}


@contextmanager
def open_database(
    table_uri: str, sql: str, shot_id_resolver: ShotIdResolver, *, is_live: bool
) -> Iterator[duckdb.DuckDBPyConnection]:
    """Yield a database whose views contain all the rows of `table_uri` that `sql` can access.

    The rows have a `wall_time` column if `is_live` is set or `sql` mentions that column.
    """
    schema = (
        ROW_SCHEMA.append(WALL_TIME_FIELD)
        if is_live or WALL_TIME_FIELD.name in sql.lower()
        else ROW_SCHEMA
    )
    with tempfile.TemporaryDirectory(prefix="uvos-") as temporary_directory:
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "enable_external_file_cache": False,  # Each file is read only once.
            "python_enable_replacements": False,
            "temp_directory": temporary_directory,
        }
        with duckdb.connect(config=config) as database:
            database.execute("SET enable_progress_bar = false")
            database.create_function(
                "_shot_id",
                shot_id_resolver.resolve_columns,
                [VARCHAR, BIGINT],
                INTEGER,
                type=PythonUDFType.ARROW,
            )
            view_builder = _ViewBuilder(database, table_uri, schema, Path(temporary_directory))
            try:
                view_builder.create_views_for_query(sql)
            except duckdb.Error as error:
                raise _build_read_error(table_uri, error) from error
            try:
                yield database
            except duckdb.Error as error:
                if ".parquet" in str(error) and ".parquet" not in sql:
                    raise _build_read_error(table_uri, error) from error
                view_builder.create_views(_VIEW_QUERIES, [], {}, {})
                columns = {view: database.table(view).columns for view in _VIEW_QUERIES}
                help_lines = (f"Columns of {view}: {', '.join(columns[view])}" for view in columns)
                raise UsageError("\n".join([str(error), "", *help_lines])) from error


def has_recording_shards(database: duckdb.DuckDBPyConnection) -> bool:
    """Return whether the views of `database` read files that `uvos compact` may delete."""
    return database.sql("SELECT getvariable('_has_recordings')").fetchall() == [(True,)]


def _build_read_error(table_uri: str, error: duckdb.Error) -> UvosError:
    # DuckDB embeds the message of a StorageError between the exception's type and a traceback.
    match = re.search(r"Error: ((?:s3|gs)://.*)", str(error))
    return UvosError(f"Cannot read {match[1]}" if match else f"Cannot read {table_uri}: {error}")


class _ViewBuilder:
    """A builder of a table's views in a DuckDB database.

    All data is passed as text, because an Arrow table or a parameter makes DuckDB import pandas.
    """

    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        table_uri: str,
        schema: pa.Schema,
        temporary_directory: Path,
    ) -> None:
        self._database = database
        self._table_uri = table_uri
        self._schema = schema
        self._temporary_directory = temporary_directory

    def create_views_for_query(self, sql: str) -> None:
        table_uri = self._table_uri
        database = self._database
        video = _parse_video_filter(self._database, sql)
        # Binding a view opens a file, so only the views that `sql` may reference are created.
        view_names = [view for view in _VIEW_QUERIES if view in sql.lower()] or list(_VIEW_QUERIES)
        shards = list(iter_shards(table_uri, video))
        records = dict[str, VideoRecord]()
        statistics = dict[str, str]()
        if _SUMMARY_VIEWS.intersection(view_names):
            if video is None:
                records = read_records(table_uri)
            elif record := read_record(table_uri, video):
                records = {compute_video_key(video): record}
            statistics = read_statistics(table_uri, records, shards)
            if records and (job_record := read_job_record(table_uri)):
                job_hash = job_record.settings_hash
                records = {key: mark_outdated(record, job_hash) for key, record in records.items()}
        if is_bucket(table_uri):
            from uvos_stream.storage.duckdb_filesystem import BucketFileSystem

            database.register_filesystem(BucketFileSystem(shard.file_info for shard in shards))
            thread_count_sql = f"greatest(current_setting('threads'), {_MIN_BUCKET_THREADS})"
            database.execute(f"SET threads = {thread_count_sql}")
        has_recordings = any(is_recording(shard.video_key) for shard in shards)
        database.execute(f"SET VARIABLE _has_recordings = {has_recordings}")
        self.create_views(view_names, shards, records, statistics)

    def create_views(
        self,
        view_names: Collection[str],
        shards: Sequence[ShardFile],
        records: Mapping[str, VideoRecord],
        statistics: Mapping[str, str],
    ) -> None:
        unsummarised_shards = []
        if not _SUMMARY_VIEWS.issuperset(view_names):
            self._create_shard_view("_stored_rows", shards)
        if _SUMMARY_VIEWS.intersection(view_names):
            self._create_json_view(
                "_inputs", _INPUT_SCHEMA, map(_encode_input_row, records.values())
            )
            self._create_json_view("_statistics", SUMMARY_SCHEMA, statistics.values())
            if unsummarised_shards := [
                shard for shard in shards if shard.video_key not in statistics
            ]:
                self._create_shard_view("_unsummarised_rows", unsummarised_shards)
        queries = build_view_queries(scan_rows=bool(unsummarised_shards))
        for view_name in view_names:
            self._create_view(view_name, queries[view_name])

    def _create_view(self, view_name: str, query: str) -> None:
        self._database.execute(f"CREATE OR REPLACE VIEW {view_name} AS {query}")

    def _create_json_view(
        self, view_name: str, schema: pa.Schema, json_rows: Iterable[str]
    ) -> None:
        lines = list(json_rows)
        path = self._temporary_directory / f"{view_name}.jsonl"
        path.write_text("\n".join(lines), "ascii")
        columns = ", ".join(f"{field.name}: '{_to_sql_type(field.type)}'" for field in schema)
        max_line_length = max([1 << 20, *map(len, lines)])
        self._create_view(
            view_name,
            f"FROM read_ndjson({_quote_string(glob.escape(str(path)))}, columns = {{{columns}}}, "
            f"hive_partitioning = false, maximum_object_size = {max_line_length + 1})",
        )

    def _create_shard_view(self, view_name: str, shards: Sequence[ShardFile]) -> None:
        sql_types = {field.name: _to_sql_type(field.type) for field in self._schema}
        if not shards:
            null_columns = ", ".join(
                f"NULL::{sql_type} AS {name}" for name, sql_type in sql_types.items()
            )
            self._create_view(view_name, f"SELECT {null_columns} LIMIT 0")
            return
        # The paths go in a variable: a list literal in the view is slow to parse and often copied.
        paths_json = json.dumps(self._get_shard_paths(shards))
        self._database.execute(
            f"SET VARIABLE {view_name} = {_quote_string(paths_json)}::JSON::VARCHAR[]"
        )
        # An explicit schema fills a file's missing columns with NULL, without reading every footer.
        columns = ", ".join(
            f"'{name}': {{name: '{name}', type: '{sql_type}', default_value: NULL}}"
            for name, sql_type in sql_types.items()
        )
        self._create_view(
            view_name,
            f"FROM read_parquet(getvariable('{view_name}'), hive_partitioning = false, "
            f"schema = MAP {{{columns}}})",
        )

    def _get_shard_paths(self, shards: Sequence[ShardFile]) -> list[str]:
        if is_bucket(self._table_uri):
            from uvos_stream.storage.duckdb_filesystem import BucketFileSystem

            return [BucketFileSystem.get_path(shard.file_info) for shard in shards]
        escaped_directory = glob.escape(self._table_uri)
        return [
            escaped_directory + shard.file_info.uri.removeprefix(self._table_uri)
            for shard in shards
        ]


def _encode_input_row(record: VideoRecord) -> str:
    values = record.video, record.status, record.cause, record.plan and record.plan.duration_s
    return json.dumps(dict(zip(_INPUT_SCHEMA.names, values, strict=True)))


def _to_sql_type(arrow_type: pa.DataType) -> str:
    if pa.types.is_list(arrow_type):
        return f"{_to_sql_type(arrow_type.value_type)}[]"
    if pa.types.is_struct(arrow_type):
        fields = ", ".join(f"{field.name} {_to_sql_type(field.type)}" for field in arrow_type)
        return f"STRUCT({fields})"
    return _SQL_TYPES[arrow_type]


def _quote_string(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _parse_video_filter(database: duckdb.DuckDBPyConnection, sql: str) -> str | None:
    """Return NAME if `sql` is a plain SELECT from one view with `WHERE video = 'NAME' [AND ...]`.

    Return None otherwise. The caller then lists only that video's directory, so the latency of the
    query is independent of the size of the table.
    """
    [(ast_json,)] = database.execute(f"SELECT json_serialize_sql({_quote_string(sql)})").fetchall()
    if ast_json.count('"BASE_TABLE"') != 1 or '"SUBQUERY"' in ast_json:
        return None
    match json.loads(ast_json).get("statements"):
        case [
            {
                "node": {
                    "from_table": {"type": "BASE_TABLE", "sample": None, "column_name_alias": []},
                    "cte_map": {"map": []},
                    "sample": None,
                    "where_clause": dict(condition),
                }
            }
        ]:
            terms = condition["children"] if condition["type"] == "CONJUNCTION_AND" else [condition]
            return next(filter(None, map(_parse_video_equality, terms)), None)
    return None


def _parse_video_equality(term: dict[str, Any]) -> str | None:
    match term:
        case {
            "type": "COMPARE_EQUAL",
            "left": {"column_names": [*_, "video"]},
            "right": {"literal": {"kind": "STRING", "text": str(video)}},
        }:
            return video
    return None
