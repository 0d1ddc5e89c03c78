"""`uvos eval`: compute the J and F metrics against ground truth."""

import json
import sys
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from uvos_stream.metrics.evaluate import Evaluation, Protocol

_HEADINGS = {
    "frames": "Frames",
    "objects": "Objects",
    "jf_mean": "J&F",
    "j_mean": "J",
    "j_recall": "J\nrecall",
    "j_decay": "J\ndecay",
    "f_mean": "F",
    "f_recall": "F\nrecall",
    "f_decay": "F\ndecay",
    "flicker": "Flicker",
    "id_switches": "Id\nswitches",
}


@click.command("eval")
@click.argument("predictions", metavar="OUT_OR_PNG_DIRECTORY")
@click.option(
    "--truth",
    "ground_truth",
    required=True,
    metavar="DIRECTORY",
    help="The ground truth: a DAVIS root, or masks named NAME/00000.png.",
)
@click.option(
    "--protocol",
    type=click.Choice(["union", "unsupervised", "semi-supervised"]),
    default="union",
    show_default=True,
    help="`union` is DAVIS 2016's, with all objects merged. The others are DAVIS 2017's, which "
    "score each object: against the best-matching id, or against the same id.",
)
@click.option("--split", metavar="NAME", help="Score only this DAVIS split, such as `val`.")
@click.option(
    "--sequence",
    "sequence_names",
    multiple=True,
    metavar="NAME",
    help="Score only this sequence. Repeatable.",
)
@click.option(
    "--allow-missing", is_flag=True, help="Exit 0 even if some sequences have no predictions."
)
@click.option("--json", "as_json", is_flag=True, help="Print the metrics as JSON.")
def evaluate_masks(
    predictions: str,
    ground_truth: str,
    protocol: Protocol,
    split: str | None,
    sequence_names: tuple[str, ...],
    allow_missing: bool,
    as_json: bool,
) -> None:
    """Score masks against ground truth, with the DAVIS metrics.

    It exits 1 if a labelled sequence has no predictions, since the means then omit it.
    """
    from uvos_stream.metrics.evaluate import evaluate_predictions
    from uvos_stream.metrics.objects import MAX_PROPOSALS

    show_progress = sys.stderr.isatty()
    result = evaluate_predictions(
        predictions,
        ground_truth,
        protocol=protocol,
        split=split,
        sequence_names=sequence_names,
        progress=show_progress,
    )
    counts = {name: _get_sequence_counts(result, name) for name in result.sequence_metrics}
    totals: Counter[str] = Counter()
    for sequence_counts in counts.values():
        totals.update(sequence_counts)
    overall_metrics = result.overall_metrics | totals
    sequence_metrics = {
        name: metrics | counts[name] for name, metrics in result.sequence_metrics.items()
    }
    sequence_count = len(sequence_metrics)
    missing_names = result.missing_sequences
    if as_json:
        details = {
            "sequences": sequence_count,
            "missing": missing_names,
            "per_sequence": sequence_metrics,
        }
        click.echo(json.dumps(overall_metrics | details, indent=2))
    else:
        _print_table(sequence_metrics, overall_metrics)
    click.echo(f"Frames scored: {totals['frames']:,}. Sequences: {sequence_count:,}.", err=as_json)
    if missing_names:
        click.echo(f"Labelled, but not in {predictions}: {', '.join(missing_names)}.", err=True)
    truncated_names = [
        name
        for name, score in result.sequence_scores.items()
        if score.predicted_id_count > MAX_PROPOSALS
    ]
    if truncated_names and protocol == "unsupervised":
        click.echo(
            f"The protocol allows {MAX_PROPOSALS} ids, so only the first {MAX_PROPOSALS} were "
            f"matched in: {', '.join(truncated_names)}.",
            err=True,
        )
    if missing_names and not allow_missing:
        click.echo(
            f"uvos: The means omit {len(missing_names):,} of "
            f"{len(missing_names) + sequence_count:,} "
            "sequences. Segment them, or pass --split, --sequence or --allow-missing.",
            err=True,
        )
        sys.exit(1)


def _get_sequence_counts(result: Evaluation, name: str) -> dict[str, int]:
    counts = {"frames": result.frame_counts[name]}
    if score := result.sequence_scores.get(name):
        counts |= {"objects": len(score.objects), "id_switches": score.id_switches}
    return counts


def _print_table(
    sequence_metrics: Mapping[str, Mapping[str, float]], overall_metrics: Mapping[str, float]
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    keys = [key for key in _HEADINGS if key in overall_metrics]
    metric_columns = (Column(_HEADINGS[key], justify="right") for key in keys)
    table = Table(
        Column("Sequence", overflow="fold"),
        *metric_columns,
        box=box.SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
    )

    def add_row(name: str, metrics: Mapping[str, float]) -> None:
        cells = (str(round(metrics[key], 1)) if key in metrics else "-" for key in keys)
        table.add_row(Text(name), *cells)

    for name, metrics in sequence_metrics.items():
        add_row(name, metrics)
    table.add_section()
    add_row("Mean", overall_metrics)
    Console(width=None if sys.stdout.isatty() else 200).print(table)
