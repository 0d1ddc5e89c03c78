import numpy as np
from PIL import Image

from tests.clips import write_video
from tests.trackers import composite_scene
from uvos_stream.train.recipe import DataSettings
from uvos_stream.train.score import score_model
from uvos_stream.train.sequences import load_splits


def test_score_model_uses_only_held_out_masks_and_scores_instance_ids(
    cutout_factory, background_image, tmp_path
):
    trajectories = [((30 + 3 * index, 110), (280 - 3 * index, 60)) for index in range(8)]
    images, ground_truth = composite_scene(
        trajectories, [cutout_factory("bear", 80), cutout_factory("hike", 140)], background_image
    )
    write_video(tmp_path / "walk.mp4", images, frame_rate=8)
    (tmp_path / "walk").mkdir()

    def score_against_labels(id_maps):
        for frame_number, ids in enumerate(id_maps):
            image = Image.fromarray(ids)
            image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
            image.save(tmp_path / f"walk/{frame_number:05d}.png")
        val_sequences = load_splits(DataSettings(root=str(tmp_path), held_frames=0.5)).val
        return score_model("rgbl", val_sequences)

    instance_score = score_against_labels([0 * ground_truth[0]] * 4 + ground_truth[4:])
    merged_score = score_against_labels(map(np.sign, ground_truth))
    assert instance_score.mask_count == 4
    assert min(instance_score.union_jf, instance_score.subject_jf) > 75
    assert merged_score.union_jf == instance_score.union_jf
    assert merged_score.subject_jf < instance_score.subject_jf - 15
