"""Encoding of rows as a Parquet file, which is written atomically."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from uvos_stream.masks.layout import FORMAT_VERSION, get_shard_uri
from uvos_stream.masks.row import ROW_SCHEMA, MaskRow
from uvos_stream.storage import files

WALL_TIME_FIELD = pa.field("wall_time", pa.timestamp("us", "UTC"))


def build_file_metadata(model_digest: str, settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the Parquet metadata that records the format version, `model_digest` and `settings`.

    >>> build_file_metadata("9f2c", {"preset": "fast"})
    {'uvos.format': '2', 'uvos.model': '9f2c', 'uvos.settings': '{"preset": "fast"}'}
    """
    return {
        "uvos.format": str(FORMAT_VERSION),
        "uvos.model": model_digest,
        "uvos.settings": json.dumps(settings, sort_keys=True),
    }


def encode_rows(
    rows: Sequence[MaskRow],
    metadata: Mapping[str, str],
    wall_times: Sequence[datetime] | None = None,
) -> bytes:
    """Return the bytes of a Parquet file that contains `rows`, `metadata` and any `wall_times`."""
    table = pa.Table.from_pylist(
        [row.to_dict() for row in rows], ROW_SCHEMA.with_metadata(metadata)
    )
    if metadata.get("uvos.format") == "1":  # An earlier version left these rows in a live spool.
        table = table.drop_columns("subjects")
    if wall_times is not None:
        table = table.append_column(WALL_TIME_FIELD, pa.array(wall_times, WALL_TIME_FIELD.type))
    return encode_row_groups(table.schema, [table])


def encode_row_groups(schema: pa.Schema, row_groups: Iterable[pa.Table]) -> bytes:
    """Return the bytes of a Parquet file that has `schema` and contains `row_groups`."""
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        use_dictionary=["video", "height", "width"],
        # The min and max of `rle` would add two masks to each footer, which every query reads.
        write_statistics=[name for name in schema.names if name != "rle"],
    ) as writer:
        for row_group in row_groups:
            writer.write_table(row_group)
    return sink.getvalue().to_pybytes()


def write_rows(
    table_uri: str,
    rows: Sequence[MaskRow],
    metadata: Mapping[str, str],
    wall_times: Sequence[datetime] | None = None,
) -> str:
    """Write `rows` of one video as a shard named after their first frame, and return its URI."""
    uri = get_shard_uri(table_uri, rows[0].video, rows[0].frame)
    files.write_bytes(uri, encode_rows(rows, metadata, wall_times))
    return uri
