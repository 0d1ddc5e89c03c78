"""`uvos compact`: merge a mask table's small files, so that it reads faster."""

import click

from uvos_stream.errors import UvosError


@click.command("compact")
@click.argument("out")
def compact_table(out: str) -> None:
    """Merge the small files of live recordings into hourly files.

    It also stores the statistics of finished videos that have none. It may run while a server
    records, and may be stopped at any point. Programs that read the Parquet files themselves must
    wait until it has finished.

    \b
      uvos compact masks
      uvos compact s3://bucket/masks
    """
    from uvos_stream.masks.compaction import merge_recordings
    from uvos_stream.masks.reader import MaskTable
    from uvos_stream.masks.statistics import backfill_statistics

    table = MaskTable(out)
    result = merge_recordings(table.uri)
    if result.deleted_count:
        click.echo(
            f"Merged files: {result.written_count:,} written, {result.deleted_count:,} deleted."
        )
    video_count, backfill_errors = backfill_statistics(table.uri) if table.job_record else (0, [])
    if video_count:
        click.echo(f"Stored the statistics of {video_count:,} video{'s' * (video_count != 1)}.")
    if result.error_messages or backfill_errors:
        raise UvosError("\n".join(result.error_messages + backfill_errors))
    if not result.deleted_count and not video_count:
        click.echo("Nothing to do.")
