import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.trackers import (
    InMemoryReader,
    load_cockatoo_frames,
    load_tracker_components,
    run_batch_tracker,
)
from uvos_stream.crf.postprocess import to_row
from uvos_stream.looks.batch_tracker import BatchTracker
from uvos_stream.looks.find import find_things
from uvos_stream.looks.prediction import Prediction, reference_to, sigmoid
from uvos_stream.looks.propagation import warp_masks
from uvos_stream.looks.schedule import LookSchedule
from uvos_stream.looks.view import take_view
from uvos_stream.models.architecture import Architecture
from uvos_stream.models.batcher import DynamicBatcher
from uvos_stream.models.cpu import CpuRuntime
from uvos_stream.models.file import build_model_metadata, find_model
from uvos_stream.models.gpu import TorchRuntime
from uvos_stream.models.network import Network
from uvos_stream.structures import BoxXYXY, compute_iou

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")


def run_all_stages(runtime, frame_index):
    """Return each stage's logits for a frame's largest instance, and its quality and presence."""
    motion_cue = np.random.default_rng(frame_index).integers(0, 30, (56, 98, 2), np.uint8)
    pixels = load_cockatoo_frames()[frame_index]
    keyframe = runtime.encode_view(
        take_view(pixels, motion_cue, BoxXYXY.from_image(pixels), (280, 168))
    )
    selection_logits, _ = runtime.decode_mask(keyframe, [keyframe])
    instances = find_things(runtime.get_patch_predictions(keyframe), sigmoid(selection_logits[0]))
    instance = max(instances, key=lambda instance: instance.mask.sum())
    view = take_view(pixels, motion_cue, BoxXYXY(40, 0, 260, 180), (182, 182))
    crop = runtime.encode_view(view, run_head=False)
    prior = Prediction(keyframe.view.box, keyframe.view.pixels, instance.logits, 0).over(
        view.box, (26, 26)
    )
    references = [reference_to(keyframe, instance.logits)] * 2
    prediction = runtime.track_mask(crop, np.float32([prior, 0 * prior]), references)
    refined_logits = runtime.refine_mask(crop, prediction, BoxXYXY(0, 0, 13, 13))
    propagated_logits = runtime.propagate_mask(
        warp_masks(view.pixels, [(view.pixels, refined_logits)], 0)
    )
    logits = selection_logits, instance.logits, prediction.logits, refined_logits, propagated_logits
    return logits, (prediction.quality, prediction.presence)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])
@pytest.mark.parametrize("model_name", ["rgbl", "manet"])
def test_int8_graphs_match_batched_torch_runtime(model_name, device):
    model = find_model(model_name)
    torch_runtime = TorchRuntime(model, device, 1)
    onnx_runtime = CpuRuntime(model, 1)
    frame_indices = (0, 3, 6)
    with ThreadPoolExecutor(3) as pool:
        torch_results = list(
            pool.map(lambda frame_index: run_all_stages(torch_runtime, frame_index), frame_indices)
        )
    for frame_index, (expected_logits, expected_scores) in zip(
        frame_indices, torch_results, strict=True
    ):
        actual_logits, actual_scores = run_all_stages(onnx_runtime, frame_index)
        for actual, expected in zip(actual_logits, expected_logits, strict=True):
            assert (expected > 0).mean() > 0.1
            assert compute_iou(actual > 0, expected > 0) > 0.9
        assert actual_scores == pytest.approx(expected_scores, abs=0.1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])
def test_sam_decoder_graph_matches_torch(device):
    model = find_model("rgbl")
    pixels = load_cockatoo_frames()[0]
    torch_predictor = TorchRuntime(model, device, 1).get_sam_predictor()
    onnx_predictor = CpuRuntime(model, 1).get_sam_predictor()
    image_box = BoxXYXY.from_image(pixels)
    features = torch_predictor.encode_image(pixels)
    for prompt in ([(160, 90)], [], None), ([(160, 90)], [(9, 9)], BoxXYXY(90, 9, 260, 170)):
        expected_logits, expected_ious = torch_predictor.predict_masks(features, image_box, *prompt)
        actual_logits, actual_ious = onnx_predictor.predict_masks(features, image_box, *prompt)
        assert (expected_logits > 0).any()
        assert compute_iou(actual_logits > 0, expected_logits > 0) > 0.99
        assert actual_ious == pytest.approx(expected_ious, abs=0.01)


def test_paper_architecture_runs_in_batch_tracker(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    architecture = Architecture(
        encoder="resnet18", width=32, nodes=4, side=65, motion=False, detail=False
    )
    save_file(
        Network(architecture).state_dict(),
        tmp_path / "model.safetensors",
        build_model_metadata(architecture),
    )
    rows, runtime = run_batch_tracker(
        InMemoryReader(load_cockatoo_frames()[:5]), {"model": str(tmp_path / "model.safetensors")}
    )
    assert len(rows) == runtime.encode_counts.total() == 5


def test_batcher_groups_queued_calls_and_returns_matching_results():
    batcher = DynamicBatcher(max_batch_size=4)
    batch_sizes = []
    start_event = threading.Event()

    def double_items(items):
        start_event.wait()
        batch_sizes.append(len(items))
        return [2 * item for item in items]

    with ThreadPoolExecutor(9) as pool:
        futures = [
            pool.submit(batcher.call_batched, double_items, "shape", item) for item in range(9)
        ]
        while sum(map(len, list(batcher.queues.values()))) < 5:
            start_event.wait(0.001)
        start_event.set()
    assert [future.result() for future in futures] == list(range(0, 18, 2))
    assert max(batch_sizes) == 4


def test_map_batched_defers_expensive_calls_into_full_batches():
    batcher = DynamicBatcher(max_batch_size=8)
    batch_sizes = []

    def return_items(items):
        return items

    def double_items(items):
        batch_sizes.append(len(items))
        return [2 * item for item in items]

    def run_task(value):
        for _ in range(value % 3):
            value = batcher.call_batched(return_items, "shape", value)
        return batcher.call_batched(double_items, "shape", value, is_expensive=True)

    assert list(batcher.map_batched(run_task, range(11))) == list(range(0, 22, 2))
    assert batch_sizes == [8, 3]


def test_map_batched_task_failure_does_not_block_other_tasks():
    batcher = DynamicBatcher(4)
    with pytest.raises(ZeroDivisionError):
        list(
            batcher.map_batched(
                lambda item: batcher.call_batched(list, "shape", 1 / item), [2, 0, 1]
            )
        )
    results = batcher.map_batched(lambda item: batcher.call_batched(list, "shape", item), [2, 1])
    assert list(results) == [2, 1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])
def test_torch_runtime_batches_block_keyframes_and_matches_cpu_masks(device):
    reader = InMemoryReader(load_cockatoo_frames()[:25])
    _, model, settings = load_tracker_components()
    runtime = TorchRuntime(model, device, 1)
    batch_sizes = []
    runtime.encoder.register_forward_hook(lambda _, inputs, __: batch_sizes.append(len(inputs[0])))
    schedule = LookSchedule(model, settings, reader.frame_rate)
    tracker = BatchTracker(runtime, schedule, 0, 25, 25)
    estimates = tracker.push(schedule.read(reader, 0, 25)) + tracker.finish()
    assert batch_sizes[0] == len(range(0, 25, schedule.wide_step))
    for estimate, row in zip(estimates, run_batch_tracker(reader)[0], strict=True):
        assert row.area
        assert compute_iou(to_row(estimate, "video", settings.crf).mask(), row.mask()) > 0.85


def test_call_batched_propagates_batch_exception():
    with pytest.raises(ZeroDivisionError):
        DynamicBatcher(4).call_batched(lambda items: [1 / item for item in items], "shape", 0)
