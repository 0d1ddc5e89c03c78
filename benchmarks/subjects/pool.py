"""A pool of single-threaded segmentation processes, which runs each distinct request once."""

import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import cv2

from tests.clips import open_reader
from uvos_stream.job.rows import iter_rows
from uvos_stream.job.settings import JobSettings
from uvos_stream.models.file import find_model
from uvos_stream.models.load import prepare_model
from uvos_stream.segmenter import Segmenter


class SegmentationPool:
    def __init__(self, overrides, process_count):
        self.overrides = overrides
        self.settings = JobSettings.from_options(None, overrides)
        self._pool = ProcessPoolExecutor(
            process_count, get_context("spawn"), initializer=_disable_opencv_threads
        )
        self._futures = {}
        prepare_model(find_model(self.settings.model), self.settings)

    def submit_request(self, request):
        """Return a future for the rows of `request` and the CPU seconds spent computing them."""
        model = request.model or self.settings.model
        preset = request.preset or self.settings.preset
        request = replace(request, model=model, preset=preset)
        if request not in self._futures:
            self._futures[request] = self._pool.submit(_run_request, request, self.overrides)
        return self._futures[request]

    def close(self):
        self._pool.shutdown(cancel_futures=True)


def _disable_opencv_threads():
    cv2.setNumThreads(1)


def _run_request(request, overrides):
    options = {
        "model": request.model,
        "preset": request.preset,
        "fps": request.fps,
        "find": request.find,
    }
    if request.is_live:
        segmenter = Segmenter(request.model, request.preset, request.find, overrides, threads=1)
        rows = _iter_live_rows(segmenter, request.video)
    else:
        rows = iter_rows(
            request.video, settings=overrides, hints=request.hints, threads=1, **options
        )
    start_time = time.process_time()  # The model is already loaded, so loading is not timed.
    return list(rows), time.process_time() - start_time


def _iter_live_rows(segmenter, video):
    """Yield a row for each frame of `video`, as a live replica does when it drops no frames."""
    with open_reader(video, 1080) as reader:
        for frame in reader.iter_frames():
            yield segmenter.segment(frame.pixels, frame.info.time_s)
