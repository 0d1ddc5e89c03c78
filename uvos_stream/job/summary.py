"""The result of a batch job."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field

_SUCCESS_STATUSES = ("done", "skipped", "segment", "resume", "redo")
_DRY_RUN_STATUS_LABELS = {
    "segment": "to segment",
    "resume": "to resume",
    "redo": "to redo",
    "skipped": "to skip",
    "changed": "rejected",
    "failed": "unreadable",
}
_STATUS_LABELS = {"skipped": "already done"}
_MAX_LISTED_PROBLEMS = 20


@dataclass(frozen=True, slots=True)
class Outcome:
    """The final status of one input, with the `cause` of any failure or warning."""

    video: str
    status: str
    """A record status, or `skipped` if already done. A dry run adds `segment`, `resume`, `redo`."""
    cause: str | None = None

    def __str__(self) -> str:
        line = f"{self.status:<10} {self.video}" + (f": {self.cause}." if self.cause else "")
        return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


@dataclass
class Summary:
    """The result of a batch job, as returned by `segment`.

    `str(summary)` is the report that `uvos segment` prints. The attribute names are also keys of
    `_uvos/summary.json`; see `to_json`.

    Attributes:
        out: The absolute path or bucket URI of the mask table.
        outcomes: The `video`, `status` and `cause` of each input that reached a final status.
        unfinished: The number of listed inputs that have no outcome because the run stopped early.
        frames: The number of rows that this run added to the table or replaced.
        retries: The number of retries after worker failures.
        passed_over: The number of listed files that were ignored because they are not videos.
        left_out: The videos that had more simultaneous subjects than `subjects.most`.
        unmatched_words: The text prompts of `find` that are not the label of any subject in the
            table.
        seconds: The wall-clock duration of the run.
        dry_run: True if the run only reported its decisions, and wrote nothing.
        stopped: The reason that the run stopped early, or None if it ran to completion.

    Example:
        >>> import uvos_stream as uvos
        >>> summary = uvos.segment(["clip.mp4", "missing.mp4"], "masks", fps=1, dry_run=True)
        >>> sorted(summary.counts.items())
        [('failed', 1), ('skipped', 1)]
        >>> for problem in summary.problems:
        ...     print(problem.status, problem.video)
        failed .../missing.mp4
        >>> summary.exit_code
        1
    """

    out: str
    outcomes: list[Outcome] = field(default_factory=list)
    unfinished: int = 0
    frames: int = 0
    retries: int = 0
    passed_over: int = 0
    left_out: list[str] = field(default_factory=list)
    unmatched_words: list[str] = field(default_factory=list)
    seconds: float = 0
    dry_run: bool = False
    stopped: str | None = None

    @property
    def counts(self) -> dict[str, int]:
        """The number of inputs with each status, including `unfinished`."""
        status_counts = Counter(outcome.status for outcome in self.outcomes)
        return dict(status_counts + Counter(unfinished=self.unfinished))

    @property
    def problems(self) -> list[Outcome]:
        """The outcomes of the inputs that lack an up-to-date row for some sampled frame."""
        return [outcome for outcome in self.outcomes if outcome.status not in _SUCCESS_STATUSES]

    @property
    def exit_code(self) -> int:
        """The process exit code: 1 if there are `problems` or the run stopped early, else 0."""
        return int(bool(self.problems or self.stopped))

    def to_json(self) -> str:
        """Serialize the summary as `uvos segment --json` prints it.

        Returns:
            A JSON object with `counts` and every attribute except `outcomes` and `unfinished`. It
            also has `problems`, or, in a dry run, `inputs` with the outcome of every input.

        Example:
            >>> import json
            >>> import uvos_stream as uvos
            >>> report = json.loads(uvos.Summary("/data/masks", frames=14).to_json())
            >>> report["frames"], report["problems"]
            (14, [])
        """
        outcome_fields = {"inputs": self.outcomes} if self.dry_run else {"problems": self.problems}
        summary_fields = {
            name: value
            for name, value in vars(self).items()
            if name not in ("outcomes", "unfinished")
        }
        return json.dumps(
            summary_fields | {"counts": self.counts} | outcome_fields, indent=2, default=asdict
        )

    def __str__(self) -> str:
        status_labels = _DRY_RUN_STATUS_LABELS if self.dry_run else _STATUS_LABELS
        counts_text = ", ".join(
            f"{count:,} {status_labels.get(status, status)}"
            for status, count in self.counts.items()
        )
        inputs_line = (
            f"{_format_count(sum(self.counts.values()), 'input')}: "
            f"{counts_text or 'none found yet'}."
        )
        if self.passed_over:
            inputs_line += f" Ignored {_format_count(self.passed_over, 'non-video file')}."
        if self.dry_run:
            return "\n".join(
                [*map(str, self.outcomes), inputs_line, "Dry run: nothing was written."]
            )
        problems = self.problems
        lines = [inputs_line, *(f"  {problem}" for problem in problems[:_MAX_LISTED_PROBLEMS])]
        if len(problems) > _MAX_LISTED_PROBLEMS:
            lines.append(
                f"  and {len(problems) - _MAX_LISTED_PROBLEMS:,} more, in _uvos/summary.json"
            )
        if self.left_out:
            videos_text = _format_count(len(self.left_out), "video")
            lines.append(
                f"The least prominent subjects were omitted from {videos_text}, listed in "
                "_uvos/summary.json. Increase subjects.most to track more subjects at once."
            )
        if self.unmatched_words:
            lines.append(
                f"Nothing matched --find {', '.join(map(repr, self.unmatched_words))}. Try another "
                "text prompt or a lower subjects.presence, or select the subject with --point."
            )
        rate_text = f" ({self.frames / self.seconds:,.1f} frames/s)" if self.frames else ""
        retries_text = (
            f", after {_format_count(self.retries, 'retry', 'retries')}" if self.retries else ""
        )
        lines.append(
            f"{_format_count(self.frames, 'frame')} "
            f"in {self.seconds:,.1f} s{rate_text}{retries_text}."
        )
        lines.append(f"The mask table is at {self.out}")
        return "\n".join(lines)


def _format_count(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
