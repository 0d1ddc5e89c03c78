"""Runs a job's driver on a cluster, and displays its progress."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, wait

from uvos_stream.actors.cluster import connect_cluster, count_usable_cores
from uvos_stream.actors.driver import Driver
from uvos_stream.actors.placement import Placement
from uvos_stream.job.input_queue import InputQueue
from uvos_stream.job.memory_estimate import MemoryEstimator
from uvos_stream.job.progress import Progress, ProgressBar
from uvos_stream.job.settings import JobSettings
from uvos_stream.models.file import ModelFile


def launch_driver(
    queue: InputQueue,
    model: ModelFile,
    settings: JobSettings,
    placement: Placement,
    show_progress: bool,
) -> None:
    """Segment every input in `queue`. Call this inside the `find_placement` context."""
    core_count = count_usable_cores()
    if placement.private_memory and placement.device == "cpu":
        # Ray starts an idle worker process for each CPU, even if no slot fits in memory there.
        worker_bytes = MemoryEstimator(model, settings, "cpu").estimate_worker_bytes()
        core_count = min(core_count, max(placement.private_memory.limit_bytes // worker_bytes, 1))
    with connect_cluster("local", minimal=True, num_cpus=core_count):
        progress = Progress(queue)
        stop_event = threading.Event()
        progress_bar = ProgressBar(progress) if show_progress else None
        driver = Driver(queue, progress, model, settings, placement)
        # The driver runs on a separate thread, because the calling thread must handle Ctrl-C and
        # may already be running a notebook's event loop.
        with ThreadPoolExecutor(1) as executor:
            driver_future = executor.submit(asyncio.run, driver.run_job(stop_event))
            try:
                while not wait([driver_future], timeout=0.25).done:
                    if progress_bar:
                        progress_bar.refresh_display()
            finally:
                stop_event.set()
                if progress_bar:
                    progress_bar.close()
        driver_future.result()
