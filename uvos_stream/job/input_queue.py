"""A job's input queue, which lists inputs and decides how to resume them in the background."""

import logging
import queue
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from uvos_stream.job.output import JobOutput
from uvos_stream.job.replacement import finish_replacement
from uvos_stream.job.resume import WORK_ACTIONS, ResumeDecision, decide_resume
from uvos_stream.job.staged_files import delete_obsolete_staged_files, delete_pending_files
from uvos_stream.job.summary import Outcome, Summary
from uvos_stream.masks.layout import compute_video_key, get_metadata_uri
from uvos_stream.masks.records import VideoRecord, VideoStatus, get_record_uri
from uvos_stream.storage import files
from uvos_stream.storage.uri import is_bucket
from uvos_stream.video.fingerprint import update_version
from uvos_stream.video.source import Source

log = logging.getLogger(__name__)

_MAX_QUEUED_INPUTS = 50_000
_DECISION_THREAD_COUNT = 16
_STATUS_BY_ACTION: dict[str, VideoStatus] = {"skip": "done", "reject": "changed", "fail": "failed"}


def decision_to_outcome(decision: ResumeDecision) -> Outcome:
    status_by_action = _STATUS_BY_ACTION | {"skip": "skipped", "overwrite": "redo"}
    status = status_by_action.get(decision.action, decision.action)
    return Outcome(decision.source.video, status, decision.cause)


def iter_resume_decisions(output: JobOutput, sources: Iterable[Source]) -> Iterator[ResumeDecision]:
    """Yield a decision for each of `sources`, based on the table's state when the job started."""

    def get_decision(source: Source) -> ResumeDecision:
        key = compute_video_key(source.video)
        record = output.records.get(key)
        committed_shards = output.committed_shards.get(key, set())
        return decide_resume(output, source, record, committed_shards)

    source_iterator = iter(sources)
    with ThreadPoolExecutor(_DECISION_THREAD_COUNT) as pool:
        for source in source_iterator:
            if output.records and is_bucket(source.uri):  # Copied objects are re-fingerprinted.
                yield from pool.map(
                    get_decision, [source, *islice(source_iterator, _DECISION_THREAD_COUNT - 1)]
                )
            else:
                yield get_decision(source)


class InputQueue:
    """A queue of the inputs that need processing.

    A background thread lists the inputs, and records the outcome of those that need no processing.
    """

    def __init__(
        self, output: JobOutput, sources: Iterable[Source], root: str | None, summary: Summary
    ) -> None:
        self.output = output
        self.root = root
        self.summary = summary
        self.enqueued_bytes = 0
        """The total size of the inputs that have been enqueued so far."""
        self._listed_count = 0
        self._decisions: queue.Queue[ResumeDecision] = queue.Queue(_MAX_QUEUED_INPUTS)
        self._first_result_ready = threading.Event()
        self._listing_complete = threading.Event()
        self._stop_requested = threading.Event()
        self._listing_error: Exception | None = None
        threading.Thread(target=self._list_inputs, args=[sources], daemon=True).start()

    def has_work(self) -> bool:
        """Return True if any input needs processing.

        Block until the first such input is enqueued, or until the listing ends.
        """
        self._first_result_ready.wait()
        return not self.is_exhausted

    @property
    def is_listing_complete(self) -> bool:
        """True once the listing thread has finished."""
        return self._listing_complete.is_set()

    @property
    def is_exhausted(self) -> bool:
        """True once every input is dequeued. Reading it re-raises the listing thread's error."""
        is_listing_complete = self.is_listing_complete
        if self._listing_error:
            raise self._listing_error
        return is_listing_complete and self._decisions.empty()

    @property
    def queued_count(self) -> int:
        return self._decisions.qsize()

    def pop_decision(self) -> ResumeDecision | None:
        """Dequeue and return the next input's decision, or None if the queue is currently empty."""
        with suppress(queue.Empty):
            return self._decisions.get_nowait()
        return None

    def stop_listing(self) -> None:
        """Signal the listing thread to stop, and write the final counts to `summary`."""
        self._stop_requested.set()
        self.summary.frames = self.output.committed_row_count
        self.summary.unfinished = self._listed_count - len(self.summary.outcomes)

    def delete_stale_failures(self, input_uris: list[str]) -> None:
        """Delete the failure records of those `input_uris` that were empty and now contain videos.

        Such records are written for directories and globs that match no video.
        """
        requested_uris = set(input_uris)
        reported_videos = {outcome.video for outcome in self.summary.outcomes}
        for record in self.output.records.values():
            if (
                record.uri in requested_uris
                and not record.plan
                and record.video not in reported_videos
            ):
                entry = files.get_file_info(get_record_uri(self.output.uri, record.video))
                if entry and self.output.is_current(record):
                    files.delete_version(entry)

    def close_without_work(self, decision: ResumeDecision) -> Outcome:
        """Record and return the outcome of an input that `decision` skips, rejects or fails.

        The input's rows are kept. If it failed, a record that has a plan is also left unchanged.
        """
        source = decision.source
        stored_record = decision.record
        record = stored_record or VideoRecord(source.video, source.uri, self.root, "failed")
        if decision.action == "skip" and record.plan:
            # Store the input's current version and URI, so that the next run need not read it.
            plan = replace(record.plan, fingerprint=update_version(record.plan.fingerprint, source))
            record = replace(record, uri=source.uri, root=self.root, plan=plan)
        record = replace(record, status=_STATUS_BY_ACTION[decision.action], cause=decision.cause)
        keeps_status = record.replacing or (decision.action == "fail" and record.plan)
        if (
            stored_record
            and stored_record.plan
            and stored_record.status != "done"
            and record.status == "done"
        ):
            # The decision's shard listing predates its record, and may belong to an earlier plan.
            keeps_status = not self.output.list_shards(source.video).keys() >= set(
                stored_record.plan.firsts
            )
        if record != stored_record and not keeps_status:
            self.output.save_record(record, stored_record)
        self.report_outcome(outcome := decision_to_outcome(decision))
        return outcome

    def report_outcome(self, outcome: Outcome) -> None:
        self.output.lease.release_video(outcome.video)
        self.summary.outcomes.append(outcome)
        if outcome.cause:
            log.warning("%s", outcome)

    def _list_inputs(self, sources: Iterable[Source]) -> None:
        try:
            self._recover_interrupted_writes()
            for decision in iter_resume_decisions(self.output, sources):
                if self._stop_requested.is_set():
                    return
                self._listed_count += 1
                if decision.action in WORK_ACTIONS:
                    self._enqueue_decision(decision)
                else:
                    self.close_without_work(decision)
        except Exception as error:
            self._listing_error = error
        finally:
            self._listing_complete.set()
            self._first_result_ready.set()

    def _recover_interrupted_writes(self) -> None:
        """Finish the replacements of killed jobs, and delete their unreferenced files."""
        output = self.output
        for key, record in list(output.records.items()):
            if record.replacing:
                output.records[key] = finish_replacement(output, record.video) or record
                output.committed_shards[key] = set(output.list_shards(record.video))
        delete_pending_files(output.uri)
        staged_files = files.iter_files(get_metadata_uri(output.uri, "staged"))
        for key in {entry.uri.split("/")[-2] for entry in staged_files} & output.records.keys():
            delete_obsolete_staged_files(
                output.uri, output.records[key].video, keep_unprefixed=True
            )

    def _enqueue_decision(self, decision: ResumeDecision) -> None:
        self.output.lease.reserve_video(decision.source.video)
        self.enqueued_bytes += decision.source.size
        while not self._stop_requested.is_set():
            with suppress(queue.Full):
                self._decisions.put(decision, timeout=1)
                break
        self._first_result_ready.set()
