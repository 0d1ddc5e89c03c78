"""Wrappers for DETR and SAM 2.1, which use a GPU if available and bfloat16 where it is fast."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from transformers import (
    AttentionInterface,
    DetrForObjectDetection,
    Sam2VideoConfig,
    Sam2VideoInferenceSession,
    Sam2VideoModel,
)

from pseudo_labels.boxes import XYXY
from pseudo_labels.records import Record
from uvos_stream.structures import Mask, Pixels

DETR_CHECKPOINT = "facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
SAM_CHECKPOINT = "facebook/sam2.1-hiera-tiny", "de431c4043854a71d8101e17995dfe596bf101a5"
SAM_INPUT_SIZE = 512
"""Half of SAM's training resolution, which makes inference about five times as fast."""
SAM_MEMORY_FRAMES = 3
"""The prompted frame and the last two frames instead of the last six, which doubles the speed."""
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_FAST_BF16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()
DTYPE = torch.bfloat16 if HAS_FAST_BF16 else torch.float32
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


def _compute_unfused_attention(
    _: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, scaling: float, **___: Any
) -> tuple[Tensor, None]:
    """Return the attention output (B, L, heads, D) for inputs of shape (B, heads, L, D).

    On AMD CPUs, explicit matrix products take under half the time of torch's fused attention.
    """
    weights = ((query * scaling) @ key.transpose(2, 3)).softmax(-1)
    return (weights @ value).transpose(1, 2).contiguous(), None


AttentionInterface.register("unfused", _compute_unfused_attention)


class DetrDetector:
    def __init__(self) -> None:
        torch.backends.cudnn.enabled = False  # cuDNN would build a new plan for each image size.
        name, revision = DETR_CHECKPOINT
        self.model: Any = DetrForObjectDetection.from_pretrained(
            name, revision=revision, dtype=DTYPE
        )
        self.model.to(DEVICE, memory_format=torch.channels_last)

    @torch.no_grad()
    def detect_objects(self, rgb: Pixels, short_side: int, min_score: float) -> list[Record]:
        """Return the `label`, `score` and `xyxy` of each object in `rgb` (H, W, 3), best first.

        The image is resized to `short_side`, and scores under `min_score` are dropped.
        """
        height, width = rgb.shape[:2]
        scale = min(short_side / min(height, width), 2 * short_side / max(height, width))
        size = (max(32, round(side * scale / 32) * 32) for side in (width, height))
        output = self.model(_preprocess_image(rgb, *size)[None])
        scores, class_indices = output.logits[0].float().softmax(-1)[:, :-1].max(-1)
        boxes = output.pred_boxes[0].float().tolist()
        detections = []
        for score, class_index, (x, y, w, h) in zip(
            scores.tolist(), class_indices.tolist(), boxes, strict=True
        ):
            if score >= min_score:
                normalised_xyxy = np.clip([x - w / 2, y - h / 2, x + w / 2, y + h / 2], 0, 1)
                xyxy = (normalised_xyxy * [width, height, width, height]).round(1).tolist()
                label = self.model.config.id2label[class_index]
                detections.append({"label": label, "score": round(score, 3), "xyxy": xyxy})
        return sorted(detections, key=lambda detection: -detection["score"])


class SamSegmenter:
    def __init__(self) -> None:
        name, revision = SAM_CHECKPOINT
        config: Any = Sam2VideoConfig.from_pretrained(name, revision=revision)
        config.image_size = SAM_INPUT_SIZE
        config.prompt_encoder_config.image_size = SAM_INPUT_SIZE
        config.vision_config.backbone_feature_sizes = [
            [SAM_INPUT_SIZE // stride] * 2 for stride in (4, 8, 16)
        ]
        config.memory_attention_rope_feat_sizes = [SAM_INPUT_SIZE // 16] * 2
        self.model: Any = Sam2VideoModel.from_pretrained(
            name, revision=revision, config=config, dtype=DTYPE, attn_implementation="unfused"
        )
        self.model.to(DEVICE)
        self.model.num_maskmem = SAM_MEMORY_FRAMES
        encoder = self.model.vision_encoder.backbone
        encoder._get_pos_embed = cache(encoder._get_pos_embed)

    def create_session(self, frames: Sequence[Pixels]) -> SamSession:
        return SamSession(self.model, frames)


class SamSession:
    """SAM's state for one image or video. It caches frame features and tracks a single object."""

    def __init__(self, model: Any, frames: Sequence[Pixels]) -> None:
        self.model = model
        self.frame_count = len(frames)
        self.height, self.width = frames[0].shape[:2]
        self.session = Sam2VideoInferenceSession(
            torch.stack(
                [_preprocess_image(frame, SAM_INPUT_SIZE, SAM_INPUT_SIZE) for frame in frames]
            ),
            self.height,
            self.width,
            inference_device=DEVICE,
            inference_state_device=DEVICE,
            video_storage_device=DEVICE,
            dtype=DTYPE,
            max_vision_features_cache_size=len(frames),
        )

    def segment_box(self, frame_index: int, xyxy: XYXY) -> Mask:
        """Start a new object from the box `xyxy` at `frame_index`, and return its (H, W) mask."""
        self.session.reset_tracking_data()
        scale = torch.tensor([SAM_INPUT_SIZE / self.width, SAM_INPUT_SIZE / self.height])
        prompt = {
            "point_coords": torch.tensor(xyxy, dtype=torch.float32).view(1, 1, 2, 2) * scale,
            # SAM's labels 2 and 3 mark the top-left and bottom-right corners of a box.
            "point_labels": torch.tensor([[[2, 3]]], dtype=torch.int32),
        }
        self.session.add_point_inputs(self.session.obj_id_to_idx(1), frame_index, prompt)
        self.session.obj_with_new_inputs = [1]
        return self._segment_frame(frame_index, run_mem_encoder=self.frame_count > 1)

    def propagate_mask(self, start_index: int, *, reverse: bool) -> Iterator[tuple[int, Mask]]:
        """Yield the index and the object's (H, W) mask for each frame after `start_index`.

        If `reverse` is True, yield the frames before `start_index` instead, in descending order.
        """
        for frame_index in (
            range(start_index - 1, -1, -1) if reverse else range(start_index + 1, self.frame_count)
        ):
            yield frame_index, self._segment_frame(frame_index, reverse=reverse)

    @torch.no_grad()
    def _segment_frame(self, frame_index: int, **options: bool) -> Mask:
        logits = self.model(self.session, frame_idx=frame_index, **options).pred_masks.float()
        upsampled_logits = interpolate(logits, (self.height, self.width), mode="bilinear")
        return (upsampled_logits[0, 0] > 0).cpu().numpy()


def _preprocess_image(rgb: Pixels, width: int, height: int) -> torch.Tensor:
    """Return `rgb` (H, W, 3) as a normalised (3, `height`, `width`) tensor on `DEVICE`."""
    is_downscale = width * height < rgb.shape[0] * rgb.shape[1]
    interpolation = cv2.INTER_AREA if is_downscale else cv2.INTER_CUBIC
    pixels = cv2.resize(rgb, (width, height), interpolation=interpolation) / np.float32(255)
    return (
        torch.from_numpy((pixels - IMAGENET_MEAN) / IMAGENET_STD)
        .to(DEVICE)
        .permute(2, 0, 1)
        .to(DTYPE)
    )
