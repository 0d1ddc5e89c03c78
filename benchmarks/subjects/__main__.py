"""Subject segmentation benchmarks: `python -m benchmarks.subjects FOOTAGE LABELS`.

FOOTAGE contains `everyday/`, `cameras/`, `scenery/`, `davis16/` and `davis17/`. LABELS is the
pseudo-label directory. An asterisk marks a clip in its training split. Tune settings on `held`. The
`davis` rows use validation clips, and are for reporting only. The exit code is 1 if a check fails.
"""

import argparse
import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import cv2

from benchmarks.subjects.clips import CliOptions, ClipCatalogue
from benchmarks.subjects.contact_sheets import write_contact_sheets
from benchmarks.subjects.pool import SegmentationPool
from benchmarks.subjects.result import Check, ClipResult
from benchmarks.subjects.targets import TARGET_GROUPS, build_targets
from uvos_stream.cli.options import build_overrides
from uvos_stream.errors import UvosError


def parse_arguments():
    row_names = [*build_targets(ClipCatalogue(None, None, None), None), *TARGET_GROUPS]
    # Use argparse, because a click option cannot take a variable number of values.
    parser = argparse.ArgumentParser("python -m benchmarks.subjects", description=__doc__)
    parser.add_argument("footage", type=Path, metavar="FOOTAGE")
    parser.add_argument("labels", type=Path, metavar="LABELS")
    group_help = " ".join(f"`{name}` is: {members}." for name, members in TARGET_GROUPS.items())
    only_options = {"nargs": "+", "action": "extend", "choices": row_names, "metavar": "ROW"}
    parser.add_argument(
        "--only", **only_options, help=f"Any of: {', '.join(row_names)}. {group_help}"
    )
    parser.add_argument("--model", metavar="rgbl|manet|FILE")
    parser.add_argument("--preset", metavar="fast|balanced|best")
    parser.add_argument(
        "--set", action="append", default=[], dest="assignments", metavar="KEY=VALUE"
    )
    parser.add_argument("--sheets", type=Path, metavar="DIR", help="Write contact sheets here.")
    parser.add_argument(
        "--jobs", type=int, default=os.cpu_count(), help="The number of worker processes."
    )
    return parser.parse_args()


def run_targets(targets, pool, sheet_directory):
    """Print the report of each of `targets` when its clips finish, and yield its checks."""
    submissions = {
        name: [(clip, pool.submit_request(clip.request)) for clip in target.get_clips()]
        for name, target in targets.items()
    }
    for name, target in targets.items():
        print(f"== {name}", flush=True)
        results = [ClipResult(clip, *future.result()) for clip, future in submissions[name]]
        for line in target.evaluate_results(results):
            print(line if isinstance(line, Check) else f"      {line}", flush=True)
            if isinstance(line, Check):
                yield line
        if sheet_directory:
            write_contact_sheets(sheet_directory, name, results)


def main():
    arguments = parse_arguments()
    cv2.setNumThreads(1)
    options = CliOptions(arguments.model, arguments.preset, arguments.assignments)
    pool = SegmentationPool(
        build_overrides(arguments.assignments, model=arguments.model, preset=arguments.preset),
        arguments.jobs,
    )
    with tempfile.TemporaryDirectory() as directory, closing(pool):
        catalogue = ClipCatalogue(
            arguments.footage.absolute(), arguments.labels.absolute(), Path(directory)
        )
        all_targets = build_targets(catalogue, options)
        selected_names = {
            member
            for name in arguments.only or all_targets
            for member in TARGET_GROUPS.get(name, name).split()
        }
        targets = {name: target for name, target in all_targets.items() if name in selected_names}
        checks = [
            check
            for check in run_targets(targets, pool, arguments.sheets)
            if check.has_passed is not None
        ]
    pass_count = sum(bool(check.has_passed) for check in checks)
    print(f"{pass_count} of {len(checks)} checks pass.")
    return int(pass_count < len(checks))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UvosError as error:
        sys.exit(str(error))
