"""Fixtures and pytest hooks that are shared by all test packages."""

import os
import uuid
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.clips import read_first_frames
from tests.servers import MinioServer
from tests.trackers import composite_scene
from uvos_stream.structures import BoxXYXY

# Prevent the storage clients from querying a cloud metadata service for credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["NO_GCE_CHECK"] = "true"

RAY_TEST_PREFIXES = (
    "actors/",
    "train/test_launch.py",
    "test_doctests.py",
    "test_packaging.py",
    "test_segmenter.py",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Report a skipped test as failed in CI, unless it was skipped for lack of a GPU."""
    report = yield
    is_skipped = report.skipped and not hasattr(report, "wasxfail")
    if is_skipped and os.environ.get("CI") == "true" and "GPU" not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"CI may not skip this test: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign `items` to xdist groups: one per file, and a single group for tests that start Ray."""
    for item in items:
        test_file = item.nodeid.partition("::")[0].removeprefix("tests/")
        item.add_marker(
            pytest.mark.xdist_group("ray" if test_file.startswith(RAY_TEST_PREFIXES) else test_file)
        )


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    server = MinioServer(tmp_path_factory.mktemp("minio"))
    server.start_process()
    yield server
    server.stop_process()


@pytest.fixture
def bucket(minio, monkeypatch):
    """The URI of a new, empty MinIO bucket, with its credentials set in the environment."""
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    name = f"test-{uuid.uuid4().hex[:12]}"
    minio.client.create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def davis_directory():
    """The directory of DAVIS 2016 clips and masks, which is a sibling of the checkout."""
    directory = Path(__file__).parents[2] / "shared" / "davis16"
    if not directory.is_dir():
        pytest.skip(f"the DAVIS clips are not in {directory}")
    return directory


@pytest.fixture(scope="session")
def cutout_factory(davis_directory):
    """A function that returns the subject of a DAVIS clip's first frame as an RGBA image.

    Its arguments are the training clip's `name` and the output `height`.
    """

    def create_cutout(name, height):
        with zipfile.ZipFile(davis_directory / "truth.zip") as archive:
            mask = cv2.imdecode(np.frombuffer(archive.read(f"{name}/00000.png"), np.uint8), 0)
        frame = read_first_frames(davis_directory / f"train/{name}.mp4", 1)[0]
        patch = BoxXYXY.from_mask(mask > 0).crop_image(np.dstack([frame, mask]))
        scale = height / len(patch)
        return cv2.resize(patch, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)

    return create_cutout


@pytest.fixture(scope="session")
def two_subject_scene(cutout_factory, background_image):
    """16 static-camera frames and their id maps, with a disjoint bear (id 1) and hiker (id 2)."""
    positions_by_frame = [
        ((20 + 3 * frame_index, 110), (300 - 3 * frame_index, 70)) for frame_index in range(16)
    ]
    return composite_scene(
        positions_by_frame,
        [cutout_factory("bear", 80), cutout_factory("hike", 130)],
        background_image,
    )


@pytest.fixture(scope="session")
def background_image(davis_directory):
    """A (240, 400, 3) image of grass and a fence, with no subject."""
    return cv2.resize(
        read_first_frames(davis_directory / "train/lucia.mp4", 1)[0][280:, :260], (400, 240)
    )
