import os

import pytest


@pytest.fixture(autouse=True)
def _isolated_cloud_environment(monkeypatch, tmp_path_factory):
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_")) and name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    config_directory = tmp_path_factory.mktemp("settings")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "CLOUDSDK_CONFIG"):
        monkeypatch.setenv(name, str(config_directory / name))


@pytest.fixture
def set_env(monkeypatch):
    """A function that sets environment variables, and unsets those whose value is None."""

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
            if value is None:
                monkeypatch.delenv(name)

    return set_variables
