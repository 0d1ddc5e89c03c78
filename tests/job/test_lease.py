"""Tests that a job's lease blocks corrections while the job runs, and never blocks another job."""

import time

import pytest

from tests.clips import iter_numbered_frames, write_video
from tests.job.fake_job import claim_output, run_fake_job
from uvos_stream.job import lease
from uvos_stream.job.input_queue import InputQueue
from uvos_stream.job.lease import Lease, LeaseHeldError
from uvos_stream.job.summary import Summary


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return str(write_video(tmp_path_factory.mktemp("inputs") / "a.mp4", iter_numbered_frames(12)))


def test_queued_video_is_leased_until_job_ends(clip, tmp_path):
    output, sources = claim_output([clip], tmp_path)
    assert InputQueue(output, sources, None, Summary(output.uri)).has_work()
    with output.lease.keep_alive():
        Lease(output.uri).check_available("other.mp4")
        with pytest.raises(LeaseHeldError, match="is working on"):
            Lease(output.uri).check_available(clip)
    Lease(output.uri).check_available(clip)
    assert not list(tmp_path.glob("_uvos/leases/*"))


def test_lease_of_killed_job_expires_and_does_not_block_resume(clip, tmp_path, monkeypatch):
    run_fake_job([clip], tmp_path, kill_position=8)
    with pytest.raises(LeaseHeldError):
        Lease(str(tmp_path)).check_available(clip)
    assert run_fake_job([clip], tmp_path).frames == 4
    expiry_time = time.time() + lease.TIMEOUT_S + 1
    monkeypatch.setattr(time, "time", lambda: expiry_time)
    Lease(str(tmp_path)).check_available(clip)


def test_lease_renewal_drops_released_videos(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_INTERVAL_S", 0.01)
    holder = Lease(str(tmp_path))
    holder.acquire_video("finished.mp4")
    holder.acquire_video("running.mp4")
    (path,) = tmp_path.glob("_uvos/leases/*")
    with holder.keep_alive():
        holder.release_video("finished.mp4")
        expiry_time = int(time.time()) + lease.TIMEOUT_S + 2
        monkeypatch.setattr(time, "time", lambda: expiry_time)
        deadline = time.monotonic() + 20
        while str(expiry_time) not in path.read_text() and time.monotonic() < deadline:
            time.sleep(0.01)
        Lease(str(tmp_path)).check_available("finished.mp4")
        with pytest.raises(LeaseHeldError):
            Lease(str(tmp_path)).check_available("running.mp4")
