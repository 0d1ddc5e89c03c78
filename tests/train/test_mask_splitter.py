import numpy as np

from tests.trackers import composite_scene, load_tracker_components
from uvos_stream.structures import compute_iou
from uvos_stream.train.labelled_image import InstanceInfo, LabelledImage
from uvos_stream.train.mask_splitter import MaskSplitter


def test_splitter_partitions_binary_mask_and_preserves_its_union(cutout_factory, background_image):
    cutouts = [cutout_factory("bear", 90), cutout_factory("hike", 150)]
    (pixels,), (expected_ids,) = composite_scene(
        [((40, 110), (150, 50))], cutouts, background_image
    )
    splitter = MaskSplitter(load_tracker_components()[0], "")
    binary_mask = np.sign(expected_ids)
    result = splitter(LabelledImage(pixels, binary_mask, {1: InstanceInfo(is_merged=True)}))
    assert np.array_equal(result.subject_mask, expected_ids > 0)
    assert len(result.list_ids()) == 2
    for expected_id in (1, 2):
        best_iou = max(
            compute_iou(result.instance_ids == actual_id, expected_ids == expected_id)
            for actual_id in result.list_ids()
        )
        assert best_iou > 0.85
    # Without `is_merged`, id 1 is a single instance and is not split.
    assert splitter(LabelledImage(pixels, binary_mask)).list_ids() == [1]
