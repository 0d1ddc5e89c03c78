"""`redact` fails closed: it hides every subject that no term on `id` or `label` exempts."""

import itertools
import random
import re
import shlex
from dataclasses import dataclass, replace

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import ExifTags, Image

from tests.clips import write_video
from tests.export.test_videos import decode_video
from tests.tables import write_job_record, write_video_masks, write_video_record
from uvos_stream.cli.main import uvos
from uvos_stream.errors import UsageError
from uvos_stream.export.run import export
from uvos_stream.hints import Hint
from uvos_stream.masks import layout, records
from uvos_stream.storage import files

HEIGHT, WIDTH = 180, 320
TEXTURE = np.kron(
    np.random.default_rng(0).integers(0, 2, (HEIGHT // 2, WIDTH // 2, 1)), np.full((2, 2, 3), 255)
).astype(np.uint8)
PERSON_LABELS = dict.fromkeys((1, 2, 3), "person")
CLICK_HINT = Hint(id=1, frame=0, points=[(30, 100)])
AUTOMATIC_HINT = Hint(automatic=True)


def draw_people(frame, height=HEIGHT, width=WIDTH):
    """Return an id map with subjects 1 and 2, and with a small subject 3 from `frame` 8 on."""
    ids = np.zeros((height, width), np.uint8)
    ids[70:130, 20 + frame : 50 + frame] = 1
    ids[70:130, 145:175] = 2
    ids[90:110, 270:290] = 3 * (frame >= 8)
    return ids


def draw_moving_box(frame, height=HEIGHT, width=WIDTH):
    mask = np.zeros((height, width), bool)
    mask[80:140, 10 + 3 * frame : 40 + 3 * frame] = True
    return mask


def write_textured_video(path, frame_count=12, frame_rate=4, **options):
    return write_video(path, [TEXTURE] * frame_count, frame_rate=frame_rate, **options)


def measure_sharpness(image, mask):
    """Return the gradient correlation of `image` with `TEXTURE`: about 1 if sharp, 0 if hidden."""
    gradient, source_gradient = (
        np.diff(pixels[..., 1].astype(float), axis=1, append=0)[mask] for pixels in (image, TEXTURE)
    )
    return gradient @ source_gradient / (source_gradient @ source_gradient)


def export_redacted_frames(table_directory, output_path, **options):
    """Return the frames of the table's one redacted video."""
    result = export(table_directory, "redact", output_path, overwrite=True, **options)
    assert (result.failures, result.videos) == ([], 1)
    return decode_video(result.path)[1]


def find_visible_ids(image, ids):
    subject_ids = np.unique(ids)[1:].tolist()
    return {
        subject_id
        for subject_id in subject_ids
        if measure_sharpness(image, ids == subject_id) > 0.1
    }


def get_suggested_where(error):
    return shlex.split(re.search(r"""--where (".*?"|'.*')\.""", str(error.value))[1])[0]


@pytest.fixture(scope="module")
def clip_path(tmp_path_factory):
    return write_textured_video(tmp_path_factory.mktemp("redact") / "a.mp4")


@pytest.fixture
def people_table(clip_path, table_directory):
    write_job_record(table_directory, find=["person"])
    write_video_masks(table_directory, clip_path, draw_people, labels=PERSON_LABELS)


@pytest.mark.parametrize(
    ("where", "frames", "visible_ids"),
    [
        (None, range(12), set()),
        ("time_s < 1", range(4), set()),
        ("frame NOT BETWEEN 2 AND 8", [0, 1, 9, 10, 11], set()),
        ("id != 2", range(12), {2}),
        ("id != 2 AND area > 1000", range(12), {2}),
        ("label = 'person' AND score > 2", range(12), set()),
        ("id = 1 AND time_s >= 2", range(8, 12), {2, 3}),
        ("id = 1 OR time_s < 1", range(12), set()),
        ("NOT (id = 2 OR frame < 6) -- a comment", range(6, 12), {2}),
        ("id = frame", range(12), set()),
        ("subject_masks.ID IN (SELECT id FROM subjects WHERE start_s = 0)", range(12), {3}),
        ("status = 'done' AND id NOT IN (2, NULL) AND frame = 9", [9], {2}),
    ],
)
def test_frame_terms_select_frames_and_only_id_terms_exempt_subjects(
    people_table, table_directory, output_path, where, frames, visible_ids
):
    for frame, image in zip(
        frames, export_redacted_frames(table_directory, output_path, where=where), strict=True
    ):
        ids = draw_people(frame)
        assert find_visible_ids(image, ids) == visible_ids & set(np.unique(ids))


@pytest.mark.parametrize("where", ["label = 'person'", "label != 'presenter'", "label IS NULL"])
def test_redact_hides_unlabelled_hinted_subject(clip_path, table_directory, output_path, where):
    write_job_record(table_directory, find=["person"])
    write_video_masks(
        table_directory,
        clip_path,
        draw_people,
        labels={2: "presenter", 3: "person"},
        hints=[CLICK_HINT, AUTOMATIC_HINT],
    )
    assert find_visible_ids(
        export_redacted_frames(table_directory, output_path, where=where)[9], draw_people(9)
    ) & {1, 2} == {2}


@pytest.mark.parametrize("hints", [[], [CLICK_HINT, AUTOMATIC_HINT]])
@pytest.mark.parametrize("where", [None, "video LIKE '%a.mp4'", "time_s < 9", "id > 0", "id != 2"])
def test_redact_rejects_automatic_subjects_without_explicit_ids(
    clip_path, table_directory, output_path, where, hints
):
    write_video_masks(table_directory, clip_path, draw_people, hints=hints)
    with pytest.raises(UsageError, match=r"uvos segment \S+a.mp4 --out \S+ --find person") as error:
        export(table_directory, "redact", output_path, where=where)
    assert not output_path.exists()
    image = export_redacted_frames(table_directory, output_path, where=get_suggested_where(error))[
        9
    ]
    assert find_visible_ids(image, draw_people(9)) == ({2} if where == "id != 2" else set())


def test_suggested_command_uses_new_path_of_moved_video(tmp_path, table_directory, output_path):
    write_video_masks(table_directory, write_textured_video(tmp_path / "old/a.mp4", 2), draw_people)
    root = (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(UsageError, match=f"uvos segment {root}/a.mp4 --out"):
        export(table_directory, "redact", output_path, root=root)


def test_subject_selection_mode_is_validated_per_video(
    clip_path, tmp_path, table_directory, output_path
):
    write_video_masks(table_directory, clip_path, draw_people, hints=[CLICK_HINT])
    write_video_masks(table_directory, write_textured_video(tmp_path / "b.mp4", 2), draw_people)
    with pytest.raises(UsageError, match=r"^\S+b.mp4: its subjects are automatic[^\n]*$"):
        export(table_directory, "redact", output_path)
    assert (
        len(export_redacted_frames(table_directory, output_path, where="video LIKE '%a.mp4'")) == 12
    )


def test_redact_rejects_stale_rows_after_interrupted_overwrite(
    clip_path, table_directory, output_path
):
    write_video_masks(table_directory, clip_path, draw_people, labels=PERSON_LABELS)
    write_job_record(table_directory, find=["person"])
    with pytest.raises(UsageError, match="created with settings that differ"):
        export(table_directory, "redact", output_path)


def test_redact_rejects_hints_that_replaced_text_prompt_matches(
    clip_path, table_directory, output_path
):
    write_job_record(table_directory, find=["person"], fps=2.0)
    write_video_masks(
        table_directory, clip_path, draw_people, labels=PERSON_LABELS, hints=[CLICK_HINT]
    )
    with pytest.raises(UsageError, match=r"replaced the matches.* --find person --fps 2.0`"):
        export(table_directory, "redact", output_path)


def test_removed_subject_requires_exemption_by_id(clip_path, table_directory, output_path):
    write_job_record(table_directory, find=["person"])
    removal_hint = CLICK_HINT.model_copy(update={"id": 7, "remove": True})
    write_video_masks(
        table_directory,
        clip_path,
        draw_people,
        labels=PERSON_LABELS,
        hints=[removal_hint, AUTOMATIC_HINT],
    )
    with pytest.raises(UsageError, match=r"removed subjects.*id IN \(7\)") as error:
        export(table_directory, "redact", output_path, where="frame > 8")
    images = export_redacted_frames(table_directory, output_path, where=get_suggested_where(error))
    assert [find_visible_ids(image, draw_people(9)) for image in images] == [set()] * 3


@pytest.mark.parametrize(
    ("text_prompts", "labels", "message"),
    [
        (["giraffe"], {}, "nothing in the table matched --find 'giraffe'"),
        (["face"], {1: "face"}, "'face' is a part.* --find person"),
    ],
)
def test_redact_rejects_unmatched_or_part_text_prompt(
    clip_path, table_directory, output_path, text_prompts, labels, message
):
    write_job_record(table_directory, find=text_prompts)
    write_video_masks(
        table_directory,
        clip_path,
        lambda *arguments: (draw_people(*arguments) == 1) * len(labels),
        labels=labels,
    )
    with pytest.raises(UsageError, match=message):
        export(table_directory, "redact", output_path)


def test_unmatched_text_prompt_requires_exclusion_by_label(clip_path, table_directory, output_path):
    write_job_record(table_directory, find=["person", "car"])
    write_video_masks(table_directory, clip_path, draw_people, labels={1: "person"})
    with pytest.raises(UsageError, match="matched --find 'car'") as error:
        export(table_directory, "redact", output_path)
    image = export_redacted_frames(table_directory, output_path, where=get_suggested_where(error))[
        9
    ]
    assert find_visible_ids(image, draw_people(9)) == set()


def test_redact_skips_videos_with_incomplete_masks(tmp_path, table_directory, output_path):
    write_job_record(table_directory, **{"find": ["person"], "subjects.most": 4})
    for name in "abcd":
        write_video_masks(
            table_directory,
            write_textured_video(tmp_path / f"{name}.mp4"),
            draw_people,
            labels=PERSON_LABELS,
        )
    for name, updates in (("a", {"left_out": True}), ("b", {"status": "unfinished"})):
        record = records.read_record(str(table_directory), str(tmp_path / f"{name}.mp4"))
        write_video_record(table_directory, replace(record, **updates))
    files.delete_file(layout.get_shard_uri(str(table_directory), str(tmp_path / "c.mp4"), 10))
    limit_error, unfinished_error, missing_rows_error = export(
        table_directory, "redact", output_path
    ).failures
    assert re.search("a.mp4: it reached the limit.* --set subjects.most=200", limit_error)
    assert re.search("b.mp4: it is unfinished.*uvos segment", unfinished_error)
    assert "c.mp4: it is missing rows" in missing_rows_error
    assert [path.name for path in output_path.iterdir()] == ["d.mp4"]


def test_redact_discards_output_if_rows_are_replaced_during_export(
    people_table, clip_path, table_directory, output_path
):
    def replace_rows(*_):
        write_video_masks(
            table_directory,
            clip_path,
            draw_people,
            labels=PERSON_LABELS,
            hints=[CLICK_HINT, AUTOMATIC_HINT],
        )

    [failure] = export(
        table_directory, "redact", output_path, where="frame = 0", progress=replace_rows
    ).failures
    assert "its rows were replaced during the export" in failure
    assert list(output_path.iterdir()) == []


def test_redact_warns_about_high_doubt_intervals_and_unredacted_videos(
    people_table, tmp_path, table_directory, output_path
):
    write_video_masks(
        table_directory,
        write_textured_video(tmp_path / "empty.mp4", 2),
        lambda _, *size: np.zeros(size, bool),
    )
    write_video_masks(
        table_directory,
        write_textured_video(tmp_path / "dropout.mp4", 72, 24),
        lambda frame, *size: (draw_people(0, *size) == 2) * (not 24 <= frame < 36),
        labels=PERSON_LABELS,
    )
    result = CliRunner().invoke(
        uvos, ["export", str(table_directory), "--format", "redact", "--to", str(output_path)]
    )
    assert result.exit_code == 0
    assert "empty.mp4: nothing is hidden" in result.stderr
    assert "dropout.mp4: doubt is high. Check the result at 0:01.0-0:01.5." in result.stderr
    assert "a.mp4" not in result.stderr


@pytest.mark.parametrize("fps", [None, 2])
def test_exempt_subject_stays_sharp_when_occluding_hidden_subject(
    clip_path, table_directory, output_path, fps
):
    ids = np.zeros((HEIGHT, WIDTH), np.uint8)
    ids[30:170, 100:220] = 1
    ids[60:170, 140:180] = 2
    write_job_record(table_directory, find=["person"])
    write_video_masks(table_directory, clip_path, lambda *_: ids, labels=PERSON_LABELS, fps=fps)
    for image in export_redacted_frames(table_directory, output_path, where="id != 2"):
        assert measure_sharpness(image, ids == 2) > 0.9
        assert measure_sharpness(image, ids == 1) < 0.05


@pytest.mark.parametrize("style", ["blur", "pixelate", "fill"])
def test_each_style_covers_mask_holes_and_notches_but_not_convex_hull(
    clip_path, table_directory, output_path, style
):
    body_mask = np.zeros((HEIGHT, WIDTH), bool)
    body_mask[20:170, 20:60] = body_mask[140:170, 20:300] = True
    mask = body_mask.copy()
    mask[100:115, 30:50] = mask[40:55, 40:60] = False
    write_video_masks(table_directory, clip_path, lambda *_: mask, hints=[CLICK_HINT])
    image = export_redacted_frames(table_directory, output_path, style=style)[0]
    assert measure_sharpness(image, body_mask) < 0.03
    assert measure_sharpness(image, body_mask & ~mask) < 0.03
    inside_hull = np.zeros_like(body_mask)
    inside_hull[75:105, 110:150] = True
    assert measure_sharpness(image, inside_hull) > 0.9
    assert (image[body_mask].max() < 20) == (style == "fill")


def test_redact_covers_skipped_frames_and_gaps_and_strips_location_tag(
    tmp_path, table_directory, output_path
):
    def add_location(stream):
        stream.container.metadata.update(location="+48.85+002.29/")

    clip_path = write_textured_video(tmp_path / "a.mp4", 80, 24, configure_stream=add_location)
    assert b"loci" in clip_path.read_bytes()
    write_video_masks(
        table_directory,
        clip_path,
        lambda frame, *size: draw_moving_box(frame, *size) * (frame not in (0, 36)),
        fps=2,
    )
    images = export_redacted_frames(table_directory, output_path, where="id = 1")
    assert len(images) == 73  # The output ends at the last row, frame 72.
    top_rows = np.indices((HEIGHT, WIDTH))[0] < 20
    for frame, image in enumerate(images):
        assert np.abs(np.diff(image[..., 1], axis=1, append=0))[draw_moving_box(frame)].max() < 30
        assert measure_sharpness(image, top_rows) > 0.9
    assert b"loci" not in (output_path / "a.mp4").read_bytes()


def test_redact_covers_direction_reversal_between_sparse_rows(
    tmp_path, table_directory, output_path
):
    def draw_reversing_box(frame, *size):
        return draw_moving_box(round(20 * np.sin(np.pi * frame / 16)), *size)

    write_video_masks(
        table_directory,
        write_textured_video(tmp_path / "a.mp4", 17, 8),
        draw_reversing_box,
        fps=0.5,
        hints=[CLICK_HINT],
    )
    images = export_redacted_frames(table_directory, output_path)
    assert len(images) == 17
    for frame, image in enumerate(images):
        assert measure_sharpness(image, draw_reversing_box(frame)) < 0.03


def test_redact_hides_subject_pixels_outside_roi(clip_path, table_directory, output_path):
    body_mask = draw_people(0) == 2
    write_job_record(table_directory, find=["person"], roi=[0.1, 0.6, 0.9, 0.4])
    write_video_masks(
        table_directory,
        clip_path,
        lambda *_: body_mask & (np.indices(body_mask.shape)[0] >= 108),
        labels=PERSON_LABELS,
    )
    result = export(table_directory, "redact", output_path)
    assert "entirely outside it are not hidden" in result.warnings[0]
    image = decode_video(result.path)[1][0]
    assert measure_sharpness(image, body_mask) < 0.03
    assert measure_sharpness(image, np.indices(body_mask.shape)[0] > 160) > 0.9


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_redacted_still_image_is_upright_and_has_no_exif(
    tmp_path, table_directory, output_path, name
):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitudeRef] = "N"
    Image.fromarray(TEXTURE[::-1, ::-1]).save(tmp_path / name, exif=exif, quality=95)
    write_job_record(table_directory, find=["person"])
    write_video_masks(table_directory, tmp_path / name, draw_people, labels=PERSON_LABELS)
    assert (
        export(table_directory, "redact", output_path, where="id != 2").path == output_path / name
    )
    with Image.open(output_path / name) as image:
        assert (image.size, dict(image.getexif())) == ((WIDTH, HEIGHT), {})
        assert find_visible_ids(np.asarray(image), draw_people(0)) == {2}


def test_redacted_image_zeroes_transparent_pixels(tmp_path, table_directory, output_path):
    alpha = np.full((HEIGHT, WIDTH), 255, np.uint8)
    alpha[:20] = 0
    Image.fromarray(np.dstack([TEXTURE, alpha])).save(tmp_path / "a.png")
    write_video_masks(table_directory, tmp_path / "a.png", draw_people, hints=[CLICK_HINT])
    assert not np.asarray(Image.open(export(table_directory, "redact", output_path).path))[
        :20
    ].any()


@dataclass(frozen=True)
class Condition:
    sql: str
    evaluate: object
    """A predicate on an id, a label and the truth value of each of `OTHER_TERMS`."""


OTHER_TERMS = ["time_s < 2", "frame % 3 = 0", "area > 1000", "score > 0.99", "video LIKE '%.mp4'"]
IDENTITY_TERMS = [
    Condition("id = 1", lambda subject_id, label, _: subject_id == 1),
    Condition("id != 2", lambda subject_id, label, _: subject_id != 2),
    Condition("id IN (2, 3)", lambda subject_id, label, _: subject_id in (2, 3)),
    Condition("label = 'person'", lambda subject_id, label, _: label == "person"),
    Condition("label != 'presenter'", lambda subject_id, label, _: label != "presenter"),
]


def generate_condition(rng, depth):
    operator = rng.choice(["term", "NOT", "AND", "AND", "OR"]) if depth else "term"
    if operator == "term":
        if rng.random() < 0.5:
            return rng.choice(IDENTITY_TERMS)
        index = rng.randrange(len(OTHER_TERMS))
        return Condition(
            OTHER_TERMS[index], lambda subject_id, label, term_values: term_values[index]
        )
    left = generate_condition(rng, depth - 1)
    if operator == "NOT":
        return Condition(f"NOT ({left.sql})", lambda *arguments: not left.evaluate(*arguments))
    right = generate_condition(rng, depth - 1)
    reduce_operands = all if operator == "AND" else any
    return Condition(
        f"({left.sql}) {operator} ({right.sql})",
        lambda *arguments: reduce_operands(
            operand.evaluate(*arguments) for operand in (left, right)
        ),
    )


def is_exempt(condition, subject_id, label):
    """Return True if `condition` excludes the subject for all values of its other terms."""
    assignments = itertools.product([False, True], repeat=len(OTHER_TERMS) - 1)
    return not any(
        condition.evaluate(subject_id, label, (*term_values, True)) for term_values in assignments
    )


def write_random_video_masks(rng, table_directory, clip_path):
    """Write the masks of `--find person` after random hints and corrections, and return labels."""
    labels = dict(PERSON_LABELS)
    edits = {
        subject_id: rng.choice(["none", "none", "click", "label", "remove"])
        for subject_id in labels
    }
    hints = []
    for subject_id, edit in edits.items():
        label = "presenter" if edit == "label" else None
        if edit != "none":
            update = {"id": subject_id, "label": label, "remove": edit == "remove"}
            hints.append(CLICK_HINT.model_copy(update=update))
            labels[subject_id] = label or labels[subject_id]
    keeps_matches = not hints or rng.random() < 0.8
    stored_ids = [
        subject_id
        for subject_id, edit in edits.items()
        if edit != "remove" and (keeps_matches or edit != "none")
    ]

    def draw_stored_subjects(*arguments):
        ids = draw_people(*arguments)
        return ids * np.isin(ids, stored_ids)

    write_job_record(table_directory, find=["person"])
    stored_labels = {
        subject_id: None if edits[subject_id] == "click" and rng.random() < 0.5 else label
        for subject_id, label in labels.items()
    }
    hints += [AUTOMATIC_HINT] if hints and keeps_matches else []
    write_video_masks(
        table_directory, clip_path, draw_stored_subjects, labels=stored_labels, hints=hints
    )
    return labels


def test_random_conditions_and_hints_leave_only_exempt_subjects_visible(tmp_path):
    frames = [TEXTURE.copy() for _ in range(12)]
    for index, frame in enumerate(frames):
        frame[:16, :16] = 20 * index
    clip_path = write_video(tmp_path / "a.mp4", frames, frame_rate=4)
    written_count = 0
    error_messages = []
    for seed in range(40):
        rng = random.Random(seed)
        table_directory = tmp_path / f"table-{seed}"
        labels = write_random_video_masks(rng, table_directory, clip_path)
        condition = generate_condition(rng, 3)
        try:
            result = export(
                table_directory, "redact", tmp_path / f"redacted-{seed}", where=condition.sql
            )
        except UsageError as error:
            error_messages.append(str(error))
            continue
        written_count += result.videos
        exempt_ids = {
            subject_id
            for subject_id, label in labels.items()
            if is_exempt(condition, subject_id, label)
        }
        for image in decode_video(result.path)[1] if result.videos else ():
            ids = draw_people(round(image[4:12, 4:12].mean() / 20))
            assert find_visible_ids(image, ids) <= exempt_ids, (seed, condition.sql)
    assert min(written_count, len(error_messages)) >= 8
    assert all(re.search("uvos segment|--where|--point", message) for message in error_messages)
