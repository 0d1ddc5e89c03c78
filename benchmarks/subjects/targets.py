"""The benchmark's targets: the clips that each needs, and the function that evaluates them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.subjects import accuracy, commands, failure_cases, prompts, synthetic_clips
from uvos_stream.settings import PRESETS

TARGET_GROUPS = {
    "faults": "signers text bars bottles people room cars highway fps2 scenery calibration",
    "tune": "signers text bars people room cars highway cameras scenery held calibration",
}


@dataclass(frozen=True)
class Target:
    get_clips: Callable
    evaluate_results: Callable


def build_targets(catalogue, options):
    """Return the targets by name, in run order. Those that time a whole command are last."""

    def get_everyday_clips(*names):
        return [
            clip
            for name in names
            for clip in catalogue.find_pseudo_labelled_clips(f"everyday/{name}.*")
        ]

    def get_signer_clips(**request_options):
        return [clip.with_options(**request_options) for clip in get_everyday_clips("signer-*")]

    def get_signer_preset_clips():
        other_presets = (preset for preset in PRESETS if preset != (options.preset or "balanced"))
        return [clip for preset in other_presets for clip in get_signer_clips(preset=preset)]

    def get_low_fps_clips():
        clips = get_everyday_clips("aisle", "bottles", "cars", "classroom", "room")
        return [clip.with_options(fps=2) for clip in clips]

    def get_camera_clips(name="*"):
        return catalogue.find_clips(f"cameras/{name}.mp4", "cameras")

    def get_held_out_davis_clips():
        names = (
            clip.name.removeprefix("davis16-") for clip in catalogue.find_held_out_clips("davis16")
        )
        gt_clips = [
            catalogue.find_clips(f"davis16/train/{name}.mp4", "davis16")[0] for name in names
        ]
        return catalogue.find_held_out_clips("davis17") + gt_clips

    def get_all_held_out_clips():
        return get_held_out_davis_clips() + [
            clip for clip in get_camera_clips() if not clip.is_in_training_set
        ]

    def get_validation_clips(dataset):
        return catalogue.find_clips("davis16/val/*.mp4", dataset)

    def create_davis16_target(name_suffix, min_jf, **request_options):
        return Target(
            lambda: [
                clip.with_options(**request_options) for clip in get_validation_clips("davis16")
            ],
            partial(accuracy.evaluate_davis16, name_suffix=name_suffix, target=min_jf),
        )

    def create_hint_target(get_clips, hint_type, min_jf):
        return Target(
            lambda: [
                prompts.add_hints(clip, hint_type, catalogue.temporary_directory)
                for clip in get_clips()
            ],
            partial(prompts.evaluate_hints, hint_type=hint_type, target=min_jf),
        )

    return {
        "signers": Target(get_signer_clips, failure_cases.evaluate_signers),
        "signers-presets": Target(get_signer_preset_clips, failure_cases.evaluate_signers),
        "signers-live": Target(
            partial(get_signer_clips, is_live=True), failure_cases.evaluate_signers
        ),
        "text": Target(
            lambda: [
                synthetic_clips.create_text_overlay_clip(catalogue, name)
                for name in synthetic_clips.TEXT_OVERLAYS
            ],
            failure_cases.evaluate_text_overlays,
        ),
        "bars": Target(
            partial(synthetic_clips.create_letterbox_clips, catalogue),
            failure_cases.evaluate_letterboxing,
        ),
        "bottles": Target(partial(get_everyday_clips, "bottles"), failure_cases.evaluate_bottles),
        "people": Target(
            partial(get_everyday_clips, "classroom", "aisle"), failure_cases.evaluate_people
        ),
        "room": Target(partial(get_everyday_clips, "room"), failure_cases.evaluate_room),
        "cars": Target(partial(get_everyday_clips, "cars"), failure_cases.evaluate_cars),
        "highway": Target(partial(get_camera_clips, "highway"), failure_cases.evaluate_highway),
        "fps2": Target(get_low_fps_clips, failure_cases.evaluate_id_stability),
        "cameras": Target(get_camera_clips, accuracy.evaluate_cameras),
        "scenery": Target(
            partial(catalogue.find_held_out_clips, "scenery"), failure_cases.evaluate_scenery
        ),
        "held": Target(get_held_out_davis_clips, accuracy.evaluate_held_out),
        "calibration": Target(get_all_held_out_clips, accuracy.evaluate_calibration),
        "davis17": Target(partial(get_validation_clips, "davis17"), accuracy.evaluate_davis17),
        "davis16": create_davis16_target("", 87.5),
        "davis16-best": create_davis16_target(" at best", 90, preset="best"),
        "davis16-live": create_davis16_target(" live", 83, is_live=True),
        "davis16-manet": create_davis16_target(
            " with manet at best", 85, model="manet", preset="best"
        ),
        "held-masks": create_hint_target(get_held_out_davis_clips, "mask", None),
        "held-clicks": create_hint_target(get_held_out_davis_clips, "click", None),
        "davis17-masks": create_hint_target(partial(get_validation_clips, "davis17"), "mask", 80),
        "davis17-clicks": create_hint_target(partial(get_validation_clips, "davis17"), "click", 74),
        "words": Target(
            partial(prompts.create_text_prompt_clips, catalogue), prompts.evaluate_text_prompts
        ),
        "people-stills": Target(
            partial(prompts.find_held_out_stills, catalogue), prompts.evaluate_person_detection
        ),
        "eight": Target(
            lambda: [synthetic_clips.create_grid_clip(catalogue, count) for count in (1, 8)],
            commands.evaluate_subject_scaling,
        ),
        "invariance": Target(
            partial(get_everyday_clips, "aisle", "room"),
            partial(commands.evaluate_shard_invariance, options=options),
        ),
        "rate": Target(
            list, partial(commands.evaluate_throughput, catalogue=catalogue, options=options)
        ),
    }
