import os
from unittest.mock import patch

import cv2
import numpy as np
import pytest
import torch

from tests.clips import create_background, write_video
from uvos_stream.storage.cache import get_cache_directory
from uvos_stream.train.job import read_recipe


@pytest.fixture(autouse=True)
def single_torch_thread():
    """Reset torch to one thread: other tests raise the count, which is slow on a loaded machine."""
    torch.set_num_threads(1)


SMALL_RECIPE_OVERRIDES = {
    "data.patches": 30,
    "data.video_groups": 4,
    "data.still_groups": 4,
    "data.window": 2,
    "batch.stills": 1,
    "batch.videos": 2,
    "steps": 4,
    "checkpoint_every": 2,
    "device": "cpu",
    "mixed_precision": False,
}


def render_ball_frame(frame_number):
    """Return the pixels (96, 160, 3) and the mask (96, 160) of a moving ball at `frame_number`."""
    mask = cv2.circle(np.zeros((96, 160), np.uint8), (40 + 3 * frame_number, 48), 18, 255, -1)
    return np.where(mask[..., None], np.uint8((230, 30, 30)), create_background(0, 96, 160)), mask


@pytest.fixture
def data_root(tmp_path):
    """A dataset directory with three still images, and a video with every fifth frame labelled."""
    root = tmp_path / "data"
    for directory_name in ("ball", "images", "masks"):
        (root / directory_name).mkdir(parents=True)
    write_video(root / "ball.mp4", (render_ball_frame(index)[0] for index in range(20)))
    for index in range(0, 20, 5):
        cv2.imwrite(str(root / "ball" / f"{index:05d}.png"), render_ball_frame(index)[1])
    for index in range(3):
        for path_template, image in zip(
            ("images/{}.jpg", "masks/{}.png"), render_ball_frame(9 * index), strict=True
        ):
            cv2.imwrite(str(root / path_template.format(f"still{index}")), image)
    return root


@pytest.fixture
def recipe_overrides(data_root):
    """Overrides that reduce the `finetune` recipe to a few small steps on `data_root`."""
    return SMALL_RECIPE_OVERRIDES | {"data.root": str(data_root)}


@pytest.fixture
def recipe_factory(recipe_overrides):
    return lambda **overrides: read_recipe("finetune", recipe_overrides | overrides)


@pytest.fixture(autouse=True, scope="module")
def _isolated_feature_cache(tmp_path_factory):
    """A temporary feature cache. The encoder weights and ONNX graphs stay in the shared caches."""
    from huggingface_hub.constants import HF_HOME

    graph_directory = get_cache_directory() / "graphs"
    cache_home = tmp_path_factory.mktemp("cache")
    graph_directory.mkdir(parents=True, exist_ok=True)
    (cache_home / "uvos-stream").mkdir()
    (cache_home / "uvos-stream" / "graphs").symlink_to(graph_directory)
    with patch.dict(os.environ, XDG_CACHE_HOME=str(cache_home), HF_HOME=HF_HOME):
        yield
