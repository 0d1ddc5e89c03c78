"""`uvos query`: run SQL on a mask table."""

import shutil
import sys
import tempfile

import click


@click.command("query")
@click.argument("out")
@click.argument("sql")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "csv", "json"]),
    default="table",
    show_default=True,
    help="`table` shows up to 200 rows; `csv` and `json` print all rows.",
)
def query_table(out: str, sql: str, output_format: str) -> None:
    """Run a DuckDB SQL query on a mask table.

    The views `masks` and `frame_doubts` have a row for each frame, `videos` one for each input,
    `subjects` one for each subject, and `subject_masks` one for each subject in each frame.

    \b
      uvos query OUT "SELECT video, best_time_s FROM videos WHERE subject_share > 0"
      uvos query OUT "SELECT video, id, start_s, end_s FROM subjects"
      uvos query OUT "DESCRIBE masks"
    """
    from duckdb import DuckDBPyConnection

    from uvos_stream.masks.query import has_recording_shards
    from uvos_stream.masks.query_output import write_csv, write_json
    from uvos_stream.masks.reader import MaskTable

    write_result = write_csv if output_format == "csv" else write_json

    def print_result(database: DuckDBPyConnection) -> None:
        may_restart = has_recording_shards(database)
        result = database.sql(sql)
        if result is None:  # A statement such as COPY has no result.
            return
        if output_format == "table":
            width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000
            result.show(max_rows=200, max_width=width)
        elif may_restart:  # Buffer the output, so that a restarted query prints no row twice.
            with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as buffer_file:
                write_result(result, buffer_file)
                buffer_file.seek(0)
                shutil.copyfileobj(buffer_file, sys.stdout)
        else:
            write_result(result, sys.stdout)

    MaskTable(out).run_with_database(sql, print_result)
