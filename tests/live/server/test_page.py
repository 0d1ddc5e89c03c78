import re

import numpy as np
from playwright.sync_api import expect

from tests.browser import browser, page  # noqa: F401
from tests.clips import iter_numbered_frames, write_video
from tests.live.helpers import FakeReplicaPool, run_server, wait_until
from tests.servers import find_free_port
from tests.tables import create_mask_row
from uvos_stream.export.overlay import get_subject_colour
from uvos_stream.live.request import FrameResponse
from uvos_stream.web.guard import Token

OPAQUE_PIXELS_SCRIPT = """() => {
  const canvas = document.getElementById("frame-canvas"), { width, height } = canvas;
  const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
  const indices = [...Array(width * height).keys()].filter((index) => data[4 * index + 3]);
  return [indices.length, indices[0], indices.at(-1)];
}"""


def test_page_draws_exact_mask_without_external_requests(page, server, tmp_path):
    requests = []
    errors = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.goto(server.url)
    page.select_option("#view", "cutout")
    page.set_input_files(
        "#file", write_video(tmp_path / "a.webm", iter_numbered_frames(24), "libvpx")
    )
    expect(page.locator("#rate")).to_have_text(re.compile(r"\d"))
    expect(page.locator("#latency")).to_have_text(re.compile(r"\d+ ms"))
    # The mask of `FakeReplicaPool` is a 28x32 box at (56, 16), in a frame 112 pixels wide.
    assert page.evaluate(OPAQUE_PIXELS_SCRIPT) == [28 * 32, 16 * 112 + 56, 47 * 112 + 83]
    assert not errors
    assert all(url.removeprefix("blob:").startswith(server.url) for url in requests)

    name = "<img src=x>.mp4"
    page.set_input_files("#file", {"name": name, "mimeType": "video/mp4", "buffer": b"no video"})
    expect(page.locator("#status")).to_contain_text(f"Cannot play {name}")


def test_click_sends_hint_in_frame_coordinates(page, server, tmp_path):
    def get_sent_hints():
        requests = [request for _, _, request in server.replicas.calls]
        return [hint_request.hint for request in requests for hint_request in request.hints]

    page.goto(server.url)
    page.set_input_files(
        "#file", write_video(tmp_path / "a.webm", iter_numbered_frames(24), "libvpx")
    )
    expect(page.locator("#rate")).to_have_text(re.compile(r"\d"))
    box = page.locator("#frame-canvas").bounding_box()
    scale = min(box["width"] / 112, box["height"] / 64)
    for click_count, (x, y) in enumerate([(70, 30), (10, 50), (70, 30)], 1):
        click_x = box["width"] / 2 + scale * (x - 56)
        click_y = box["height"] / 2 + scale * (y - 32)
        page.locator("#frame-canvas").click(position={"x": click_x, "y": click_y})
        while len(get_sent_hints()) < click_count:
            page.wait_for_timeout(20)
    assert [(hint.id, hint.remove) for hint in get_sent_hints()] == [
        (1, False),
        (2, False),
        (1, True),
    ]
    np.testing.assert_allclose(
        [hint.points[0] for hint in get_sent_hints()[:2]], [(70, 30), (10, 50)], atol=1
    )
    page.click("#automatic")
    expect(page.locator("#automatic")).to_be_hidden()
    wait_until(
        lambda: (
            page.wait_for_timeout(20)
            or len({request.video for *_, request in server.replicas.calls}) == 2
        )
    )


class StripeReplicaPool(FakeReplicaPool):
    """A pool that returns 40 subjects, each a vertical stripe 10 pixels wide."""

    async def process_frame(self, replica, tracker_id, request):
        ids = np.tile(np.repeat(np.arange(1, 41), 10), (64, 1))
        return FrameResponse(create_mask_row(request.video, request.frame.frame, ids))


def test_subject_colours_match_overlay_export(page, tmp_path):
    black_video = write_video(
        tmp_path / "a.webm", [np.zeros((64, 400, 3), np.uint8)] * 24, "libvpx"
    )
    with run_server(replicas=StripeReplicaPool()) as server:
        page.goto(server.url)
        page.set_input_files("#file", black_video)
        expect(page.locator("#subjects")).to_have_text("40, on 100.0% of the frame")
        pixel_row = page.locator("#frame-canvas").evaluate(
            '(canvas) => [...canvas.getContext("2d").getImageData(0, 50, 400, 1).data]'
        )
    expected = np.array([get_subject_colour(subject_id) for subject_id in range(1, 41)]) / 2
    assert np.abs(np.reshape(pixel_row, (400, 4))[5::10, :3] - expected).max() <= 3


def test_webcam_stream_prompts_for_token_and_reconnects(page):
    port = find_free_port()
    token = Token("key", is_always_required=True)
    with run_server(token=token, port=port) as server:
        page.goto(server.url)
        page.fill("#token", "key")
        page.press("#token", "Enter")
        expect(page.locator("#token-form")).to_be_hidden()
        page.click("#webcam")
        expect(page.locator("#status")).to_contain_text("live://webcam/")
    expect(page.locator("#status")).to_contain_text("Reconnecting")
    with run_server(token=token, port=port):
        expect(page.locator("#status")).to_contain_text("live://webcam/")
        page.click("#stop")
        expect(page.locator("#status")).to_have_text("Stopped.")


def test_page_reports_invalid_token_and_accepts_token_from_url(page):
    with run_server(token=Token("a+b", is_always_required=True)) as server:
        page.goto(f"{server.url}/#token=other")
        expect(page.locator("#token-error")).to_contain_text("token is invalid")
        page.click("#webcam")
        expect(page.locator("#status")).to_contain_text("token is missing or invalid")
        page.evaluate("location.hash = 'token=a+b'")
        expect(page.locator("#status")).to_contain_text("live://webcam/")


def test_page_reports_stall_and_source_end_and_clears_statistics(page, server):
    page.add_init_script("""const devices = navigator.mediaDevices;
        const getUserMedia = devices.getUserMedia.bind(devices);
        devices.getUserMedia = async (constraints) =>
            (window.camera = await getUserMedia(constraints));""")
    page.goto(server.url)
    page.click("#webcam")
    expect(page.locator("#rate")).to_have_text(re.compile(r"\d"))
    server.replicas.unblocked.clear()
    expect(page.locator("#status")).to_contain_text("has not responded")
    expect(page.locator("#rate")).not_to_have_text(re.compile(r"\d"))
    server.replicas.unblocked.set()
    expect(page.locator("#status")).to_contain_text("live://webcam/")
    page.evaluate("camera.getTracks()[0].dispatchEvent(new Event('ended'))")
    expect(page.locator("#status")).to_contain_text("webcam has stopped")
    expect(page.locator("#rate")).not_to_have_text(re.compile(r"\d"))
    frame_pixel_count = page.evaluate(OPAQUE_PIXELS_SCRIPT)[0]
    page.select_option("#view", "cutout")
    assert page.evaluate(OPAQUE_PIXELS_SCRIPT)[0] == frame_pixel_count / 8
    page.set_input_files("#file", {"name": "a.mp4", "mimeType": "video/mp4", "buffer": b"no video"})
    expect(page.locator("#frame-canvas")).to_be_hidden()
