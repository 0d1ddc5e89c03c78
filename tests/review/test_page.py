import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from playwright.sync_api import expect

import uvos_stream as uvos
from tests.browser import browser, page  # noqa: F401
from tests.clips import find_innermost_point, iter_numbered_frames, read_frame_number, write_video
from tests.review.helpers import run_review_server
from tests.tables import (
    create_box_mask,
    create_two_subject_mask,
    write_failure_record,
    write_video_masks,
)
from tests.trackers import match_ground_truth
from uvos_stream.export.overlay import get_subject_colour
from uvos_stream.job.lease import Lease

INJECTION_FILE_NAME = "<img src=x onerror=alert(1)> it's $HOME.avi"
READ_PIXELS_SCRIPT = """(canvas) => { const { width, height } = canvas;
    const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
    return [height, width, data.join()]; }"""


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("review")
    table_uri = working_directory / "masks"
    # Browsers cannot play FFV1 in AVI, so the server must decode it.
    clip = write_video(
        working_directory / INJECTION_FILE_NAME, iter_numbered_frames(60, cuts=[10]), "ffv1"
    )
    write_video_masks(
        table_uri, clip, create_two_subject_mask, presence=0.6, labels={2: "<b>car</b>"}
    )
    write_video_masks(
        table_uri, write_video(working_directory / "sure.mp4", iter_numbered_frames(5))
    )
    write_video_masks(
        table_uri,
        write_video(working_directory / "empty.mp4", iter_numbered_frames(5)),
        lambda *size: 0 * create_box_mask(*size),
    )
    write_failure_record(table_uri, "broken.mp4", "it has <i>sound</i> only")
    return working_directory


@pytest.fixture(scope="module")
def server(working_directory):
    with run_review_server(working_directory / "masks", cwd=working_directory) as endpoint:
        yield endpoint


def read_canvas(page):
    height, width, data = page.locator("#frame-canvas").evaluate(READ_PIXELS_SCRIPT)
    return np.fromstring(data, int, sep=",").reshape((height, width, 4))[..., :3]


def wait_for_frame(page, frame_number):
    expect(page.locator("#clock")).to_have_text(re.compile(f"frame {frame_number}$"))
    return read_canvas(page)


def test_video_list_sorts_by_doubt_filters_and_escapes_names(page, server):
    requests = []
    errors = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    card_titles = page.locator(".card h3")
    expect(card_titles).to_have_text([INJECTION_FILE_NAME, "sure.mp4", "empty.mp4", "broken.mp4"])
    expect(page.locator(".card img")).to_have_count(3)
    expect(page.locator(".card .error")).to_have_text("failed: it has <i>sound</i> only")
    for name, value, expected in [
        ("label", "<b>car</b>", [INJECTION_FILE_NAME]),
        ("subject", "no", ["empty.mp4"]),
        ("status", "failed", ["broken.mp4"]),
    ]:
        page.select_option(f"[name={name}]", value)
        expect(card_titles).to_have_text(expected)
        page.select_option(f"[name={name}]", "")
    page.fill("[name=name]", "nothing like it")
    expect(page.locator("#no-cards")).to_have_text("No video matches these filters.")
    assert not errors
    assert all(url.removeprefix("blob:").startswith(server.url) for url in requests)


def test_masks_match_frame_when_stepping_scrubbing_and_playing(page, server):
    page.goto(server.url)
    page.click(".card:has-text('onerror')")
    wait_for_frame(page, 0)
    for key, frame_number in [
        ("ArrowRight", 1),
        ("Shift+ArrowRight", 25),
        ("End", 59),
        (",", 58),
        ("Home", 0),
    ]:
        page.keyboard.press(key)
        assert read_frame_number(wait_for_frame(page, frame_number)) == frame_number
    for frame_number in range(1, 9):
        page.keyboard.press(".")
        masked_pixel = wait_for_frame(page, frame_number)[35, 90]
        page.keyboard.press("m")
        unmasked_pixels = read_canvas(page)[35, 90]
        page.keyboard.press("m")
        expected = (
            (unmasked_pixels + get_subject_colour(2)) / 2
            if 4 <= frame_number < 8
            else unmasked_pixels
        )
        assert masked_pixel == pytest.approx(expected, abs=3)
    box = page.locator("#timeline").bounding_box()
    page.locator("#timeline").click(position={"x": 34 + (box["width"] - 46) * 40.4 / 59, "y": 10})
    assert read_frame_number(wait_for_frame(page, 40)) == 40
    page.keyboard.press("Space")
    assert read_frame_number(wait_for_frame(page, 59)) == 59
    timeline = server.get_json(
        f"/api/timeline?video={quote(page.get_attribute('#title', 'title'))}"
    )
    assert timeline["cuts"] == [10]
    assert [subject["runs"] for subject in timeline["subjects"]] == [[[0, 59]], [[4, 7]]]


def test_page_export_matches_displayed_command(page, server, working_directory):
    page.goto(f"{server.url}/#v={quote(str(working_directory / INJECTION_FILE_NAME))}")
    expect(page.locator("#instructions")).to_contain_text("Read-only")  # The table has no model.
    page.uncheck("[aria-label='Export subject 1']")
    page.select_option("#format", "png")
    expect(page.locator("#export-command")).to_contain_text(re.compile(r"--ids .*IN \(2\)"))
    command = page.text_content("#export-command").replace("png-1", "cli")
    page.click("#export")
    expect(page.locator("#status")).to_contain_text("Exported to")
    subprocess.run(
        ["sh", "-c", command.replace("uvos", f"{sys.executable} -m uvos_stream", 1)], check=True
    )
    cli_files, page_files = (
        sorted((working_directory / "exports" / name).rglob("*.png")) for name in ("cli", "png-1")
    )
    assert len(cli_files) == 4
    assert list(map(Path.read_bytes, cli_files)) == list(map(Path.read_bytes, page_files))


def test_api_rejects_unlisted_videos_and_unauthorised_requests(server, working_directory):
    unlisted_video = write_video(working_directory / "unlisted.mp4", iter_numbered_frames(2))
    for route in ("thumbnail", "timeline", "frames", "corrections"):
        assert server.send_request("GET", f"/api/{route}?start=0&video={unlisted_video}")[0] == 404
    for headers in ({"Host": "other.test"}, {"Origin": "http://other.test"}):
        assert server.send_request("GET", "/api/videos", headers=headers)[0] == 403
    assert server.send_request("POST", f"/api/undo?video={working_directory}/sure.mp4")[0] == 403
    with run_review_server(working_directory / "masks", "--token", "key") as token_server:
        assert [
            token_server.send_request("GET", path)[0]
            for path in ("/", "/api/videos", "/api/videos?token=key")
        ] == [200, 401, 200]


def test_corrections_are_previewed_applied_reproduced_and_undone(page, two_subject_scene, tmp_path):
    images, ground_truths = (sequence[:8] for sequence in two_subject_scene)
    clip = write_video(tmp_path / "a.mp4", images, frame_rate=8)
    table_uri = tmp_path / "masks"
    hiker_hints = [{"id": 1, "mask": ground_truths[0] == 2}]
    assert uvos.segment(clip, table_uri, hints=hiker_hints, preset="fast").exit_code == 0

    def read_stored_rows():
        return list(uvos.MaskTable(table_uri).rows("a"))

    def click_frame(point, **options):
        box = page.locator("#frame-canvas").bounding_box()
        scale = min(box["width"] / 400, box["height"] / 240)
        x, y = np.subtract(point, (200, 120)) * scale + (box["width"] / 2, box["height"] / 2)
        page.locator("#frame-canvas").click(position={"x": x, "y": y}, **options)

    def click_and_wait(button, message):
        page.click(button)
        expect(page.locator("#status")).to_have_text(message)

    original_rows = read_stored_rows()
    with run_review_server(table_uri) as server:
        page.goto(f"{server.url}/#v={quote(str(clip))}")
        expect(page.locator("#instructions")).to_contain_text("Click a subject")
        page.keyboard.press("End")
        unmasked_pixels = wait_for_frame(page, 7)
        x, y = find_innermost_point(ground_truths[7] == 1)
        click_frame((x, y))
        page.fill("[aria-label='Label of subject 2']", "bear")
        assert read_canvas(page)[y, x] == pytest.approx(
            (unmasked_pixels[y, x] + get_subject_colour(2)) / 2, abs=3
        )
        page.click("[aria-label='Remove subject 1']")
        assert read_stored_rows() == original_rows
        click_and_wait("#apply", "Applied.")
        corrected_rows = read_stored_rows()
        assert [
            match_ground_truth(*pair) for pair in zip(corrected_rows, ground_truths, strict=True)
        ] == [{2: 1}] * 8
        expect(page.locator("#subjects .label")).to_have_value("bear")
        page.click("#repeat summary")
        with page.expect_download() as download:
            page.click("#hints")
        download.value.save_as(tmp_path / "hints.json")
        command = shlex.split(page.text_content("#hints-command"))
        job_lease = Lease(str(table_uri))
        job_lease.acquire_video(str(clip))
        with job_lease.keep_alive():
            page.click("#undo")
            expect(page.locator("#status")).to_contain_text(f"is working on {clip}")
            response = page.request.post(
                f"{server.url}/api/apply?video={quote(str(clip))}", data={"edits": [{"id": 2}]}
            )
            assert response.status == 409
        assert read_stored_rows() == corrected_rows
        click_and_wait("#undo", "Restored the previous rows.")
        assert read_stored_rows() == original_rows
        expect(page.locator("#undo")).to_be_disabled()
    subprocess.run([sys.executable, "-m", "uvos_stream", *command[1:]], cwd=tmp_path, check=True)
    assert [row.rle for row in read_stored_rows()] == [row.rle for row in corrected_rows]
