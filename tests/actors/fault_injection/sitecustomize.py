"""Injects failures into the test cluster's actors, according to the video's file name.

A name that contains `crash` or `hang` makes the decoder crash or hang when it opens the file, and
`late` defers that until frames are decoded. `killer` kills the decoder's node. With `trace`, the
decoding node writes a marker file next to the video. `stall` makes the model hang, and `sticky`
makes it raise an error for this video and for every later video in the same process.
"""

import os
import signal
import sys
import time
import traceback


def _inject_model_failures(stage_class):
    create_span_tracker = stage_class.create_span_tracker
    failed_names = []

    def create_failing_tracker(self, video, *arguments):
        name = os.path.basename(video.source.uri)  # noqa: PTH119
        if "stall" in name:
            time.sleep(600)
        if "sticky" in name or failed_names:
            failed_names.append(name)
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return create_span_tracker(self, video, *arguments)

    stage_class.create_span_tracker = create_failing_tracker
    stage_class.is_patched = True


def _handle_audit_event(event, arguments):
    # A model actor unpickles a `Span` for its first `begin_span` call, after it loads its stage.
    if event == "pickle.find_class" and arguments[1] == "Span":
        stage_class = sys.modules["uvos_stream.job.model_stage"].ModelStage
        if not hasattr(stage_class, "is_patched"):
            _inject_model_failures(stage_class)
    if event != "open" or not str(arguments[0]).endswith(".mp4"):
        return
    name = os.path.basename(arguments[0])  # noqa: PTH119
    is_decoding = any(
        frame.f_code.co_name == "iter_chunks" for frame, _ in traceback.walk_stack(None)
    )
    if "late" in name and not is_decoding:
        return
    if "crash" in name:
        os.kill(os.getpid(), signal.SIGKILL)
    if "killer" in name and is_decoding:
        os.kill(int(os.environ["RAY_RAYLET_PID"]), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    if "hang" in name:
        time.sleep(600)
    if "trace" in name and is_decoding:
        os.close(os.open(f"{arguments[0]}.node-{os.environ['RAY_RAYLET_PID']}", os.O_CREAT))


if "RAY_RAYLET_PID" in os.environ:
    sys.addaudithook(_handle_audit_event)
