"""Baselines for speed comparisons. Each uses all cores, and its loading time is not measured."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import cv2
import numpy as np
import timm
import torch

from uvos_stream.crf import dense
from uvos_stream.models.encoders import DeepLabV3
from uvos_stream.models.hub import DINOV2

CORE_COUNT = len(os.sched_getaffinity(0))


def measure_paper_pipeline(frames):
    """Return the frames/s of DeepLabv3-R50 at 473x473 in eager fp32, then full-size pydensecrf.

    Both papers do more work than this. It has no trained head, so its accuracy is not measured.
    """
    with ProcessPoolExecutor(CORE_COUNT, get_context("spawn")) as pool:
        return sum(pool.map(_run_paper_worker, [frames] * CORE_COUNT))


@torch.inference_mode()
def _run_paper_worker(frames):
    torch.set_num_threads(1)  # This pipeline is fastest with one single-threaded worker per core.
    cv2.setNumThreads(1)
    network = DeepLabV3("resnet50", pretrained=True).eval()

    def segment_frame(frame):
        features = network(torch.from_numpy(cv2.resize(frame, (473, 473)))[None])
        logits = cv2.resize(features[0, :, :, -1].numpy(), frame.shape[1::-1])
        return dense.refine_logits(frame, logits - logits.mean()) > 0

    return _measure_fps(segment_frame, frames)


@torch.inference_mode()
def measure_eager_encoder(frames):
    """Return the frames/s of DINOv2-S in an unoptimised torch loop, with no head and no CRF."""
    name = DINOV2["dinov2-s"].repository.removeprefix("timm/")
    encoder = timm.create_model(name, pretrained=True, img_size=(224, 392)).eval()

    def encode_frame(frame):
        pixels = torch.from_numpy(cv2.resize(frame, (392, 224))).permute(2, 0, 1)
        return encoder.forward_features(pixels[None] / 255)

    return _measure_fps(encode_frame, frames)


@torch.inference_mode()
def measure_sam2(frames, first_id_map):
    """Track the objects of `first_id_map` (H, W) through `frames` with SAM 2.1 tiny.

    Returns:
        The frames/s, and an id map (H, W) for each frame after the first.
    """
    from transformers import Sam2VideoModel, Sam2VideoProcessor

    name = "facebook/sam2.1-hiera-tiny"
    model = Sam2VideoModel.from_pretrained(name)
    processor = Sam2VideoProcessor.from_pretrained(name)
    session = processor.init_video_session(video=np.stack(frames))
    object_ids = np.unique(first_id_map)[1:].astype(int)
    prompt_masks = [first_id_map == object_id for object_id in object_ids]
    processor.add_inputs_to_inference_session(
        session, 0, obj_ids=object_ids.tolist(), input_masks=prompt_masks
    )
    model(inference_session=session, frame_idx=0)
    id_maps = []
    start_time = time.perf_counter()
    for output in model.propagate_in_video_iterator(session, start_frame_idx=1):
        full_size_logits = processor.post_process_masks(
            [output.pred_masks], [first_id_map.shape], binarize=False
        )
        logits = full_size_logits[0][:, 0].numpy()
        id_maps.append(object_ids[logits.argmax(0)] * (logits.max(0) > 0))
    return len(id_maps) / (time.perf_counter() - start_time), id_maps


def _measure_fps(process_frame, frames):
    process_frame(frames[0])  # warm-up
    start_time = time.perf_counter()
    for frame in frames:
        process_frame(frame)
    return len(frames) / (time.perf_counter() - start_time)
