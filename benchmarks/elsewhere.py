"""Accuracy on subjects from outside DAVIS: `python -m benchmarks.elsewhere DATA`.

DATA is the training data directory. The clips are synthesised from held-out still images and from
regions of DAVIS val that the subject never enters, and are encoded as H.264. Such a region may
still contain an unlabelled person, whose mask counts as a false positive.
"""

import tempfile
from pathlib import Path

import click
import cv2
import numpy as np

import uvos_stream
from tests.clips import write_video
from uvos_stream.config import parse_overrides
from uvos_stream.structures import BoxXYXY, compute_iou
from uvos_stream.train import augment
from uvos_stream.train.job import read_recipe
from uvos_stream.train.labelled_image import LabelledImage
from uvos_stream.train.scene import PastedInstance, Scene
from uvos_stream.train.sequences import load_splits

FRAME_COUNT = 19


def warp_image(image, matrix, size):
    pixels = cv2.warpAffine(image.pixels, matrix, size, borderMode=cv2.BORDER_REPLICATE)
    mask = cv2.warpAffine(image.subject_mask * np.uint8(255), matrix, size) > 127
    return LabelledImage(pixels, mask.view(np.uint8))


def create_pan_clip(image):
    """Return the labelled frames of a slow pan across `image`, scaled to a height of 480."""
    height, width = image.instance_ids.shape
    scale = 510 / height
    size = (2 * round(0.47 * width * scale), 480)
    return [
        warp_image(image, np.array([[scale, 0, -index], [0, scale, -index / 2]]), size)
        for index in range(FRAME_COUNT)
    ]


def iter_composite_frames(rng, image, background_frames):
    """Yield labelled frames of the subject of `image` moving across `background_frames`."""
    subject = image.crop_to_box(BoxXYXY.from_mask(image.subject_mask))
    height, width = subject.instance_ids.shape
    scale = rng.uniform(150, 330) / max(height, width)
    start_x = rng.uniform(300, 400)
    speed = rng.uniform(4, 10)
    for index, pixels in enumerate(background_frames):
        matrix = cv2.getRotationMatrix2D((width / 2, height / 2), 6 * np.sin(index / 3), scale)
        matrix[:, 2] += (start_x + speed * index - width / 2, 260 - height / 2)
        background = LabelledImage(cv2.resize(pixels, (854, 480)), np.zeros((480, 854), np.uint8))
        layer = warp_image(subject, matrix, (854, 480))
        yield Scene(
            background,
            pasted_instances=[PastedInstance(layer, background.bounds, "subject", True, True)],
        ).render_image()


def iter_background_clips(rng, videos):
    """Yield the frames of each of `videos`, cropped to a region that has no subject."""
    for video in videos:
        images = [video.read_labelled_image(frame) for frame in video.labelled_frames[:FRAME_COUNT]]
        if box := augment.sample_empty_box(
            rng, np.any([image.subject_mask for image in images], 0), 0.15
        ):
            box = box.expand_edges(0, 0, -(box.width % 2), -(box.height % 2))
            yield [box.crop_image(image.pixels) for image in images]


def iter_background_pans(rng, stills):
    """Yield the frames of a pan across a region that has no subject, for each of `stills`."""
    for still in stills:
        if box := augment.sample_empty_box(rng, still.subject_mask, 0.2):
            yield [image.pixels for image in create_pan_clip(still.crop_to_box(box))]


def has_one_subject(image):
    return cv2.connectedComponents(image.subject_mask.view(np.uint8))[0] == 2


@click.command(help=__doc__)
@click.argument("data")
@click.option(
    "--clips", "clip_count", default=40, help="The number of pans, and of moving-subject clips."
)
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE")
def main(data, clip_count, assignments):
    rng = np.random.default_rng(0)
    recipe = read_recipe("rgbl", {"data.root": data, "data.sets": [{"path": "taught/duts"}]})
    stills = [
        sequence.read_labelled_image(0)
        for sequence in load_splits(recipe.data).val
        if sequence.is_still
    ]
    stills = list(filter(has_one_subject, stills))
    davis_overrides = {
        "data.root": data,
        "data.sets": [{"path": "DAVIS", "split": "val"}],
    }
    backgrounds = list(
        iter_background_clips(rng, load_splits(read_recipe("rgbl", davis_overrides).data).train)
    )

    with tempfile.TemporaryDirectory() as directory:

        def segment_frames(frames):
            write_video(path := Path(directory) / "clip.mp4", frames)
            return list(
                uvos_stream.iter_rows(path, settings=parse_overrides(assignments), threads=1)
            )

        def compute_mean_j(clips):
            return 100 * np.mean(
                [
                    compute_iou(row.mask(), image.subject_mask)
                    for clip in map(list, clips)
                    for row, image in zip(
                        segment_frames(image.pixels for image in clip), clip, strict=True
                    )
                ]
            )

        print(
            f"slow pans, {clip_count} still images: "
            f"J {compute_mean_j(map(create_pan_clip, stills[:clip_count])):.1f}"
        )
        clips = (
            iter_composite_frames(rng, still, backgrounds[index % len(backgrounds)])
            for index, still in enumerate(stills[-clip_count:])
        )
        print(f"moving subjects, {clip_count} clips: J {compute_mean_j(clips):.1f}")
        for name, clips in (
            ("still images", iter_background_pans(rng, stills)),
            ("videos", backgrounds),
        ):
            false_positive_rates = [
                np.mean([row.area > 0 for row in segment_frames(clip)]) for clip in clips
            ]
            print(
                f"no subject, regions of {len(false_positive_rates)} {name}: a mask in "
                f"{np.mean(false_positive_rates):.1%} of frames, "
                f"in {np.count_nonzero(false_positive_rates)} clips"
            )


if __name__ == "__main__":
    main()
