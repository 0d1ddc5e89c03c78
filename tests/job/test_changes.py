"""Tests that a settings mismatch is reported by CLI option or setting name."""

import pytest

from uvos_stream.errors import UsageError
from uvos_stream.job import settings
from uvos_stream.job.changes import describe_changes
from uvos_stream.job.output import JobOutput
from uvos_stream.masks.records import JobRecord


def create_job_record(model_digest="9f2c", **overrides):
    job_settings = settings.JobSettings.from_options(None, overrides)
    return JobRecord(
        job_settings.get_mask_settings(model_digest),
        preset=job_settings.preset,
        model=job_settings.model,
    )


@pytest.mark.parametrize(
    ("old_job", "new_job", "expected"),
    [
        (create_job_record(), create_job_record(preset="fast"), "--preset was balanced, now fast"),
        (
            create_job_record(preset="fast"),
            create_job_record(preset="best", looks={"per_second": 10}),
            "--preset was fast, now best; looks.per_second was 3, now 10",
        ),
        (
            create_job_record(),
            create_job_record(crf={"backend": "none"}),
            "crf.backend was fast, now none",
        ),
        (
            create_job_record(fps=0.5),
            create_job_record(end=20),
            "--end was unset, now 20; --fps was 0.5, now unset",
        ),
        (
            create_job_record(),
            create_job_record("77aa", model="manet"),
            "--model was rgbl, now manet",
        ),
        (
            create_job_record(),
            create_job_record("77aa"),
            "the model rgbl now has different weights",
        ),
    ],
)
def test_describe_changes_uses_option_and_setting_names(old_job, new_job, expected):
    assert describe_changes(old_job, new_job) == expected


def test_resume_is_rejected_after_masks_version_changes(tmp_path, monkeypatch):
    JobOutput(str(tmp_path), create_job_record(), {}, overwrite=False).claim_table()
    JobOutput(str(tmp_path), create_job_record(), {}, overwrite=False).validate_table([])
    monkeypatch.setattr(settings, "MASKS_VERSION", settings.MASKS_VERSION + 1)
    with pytest.raises(UsageError, match=r"another version of uvos-stream.*--overwrite"):
        JobOutput(str(tmp_path), create_job_record(), {}, overwrite=False).validate_table([])
