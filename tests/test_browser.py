import pytest

from tests.browser import find_chromium


def test_find_chromium_skip_message_names_system_package(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(pytest.skip.Exception, match="apt install chromium") as skip:
        find_chromium()
    assert "make tools" not in str(skip.value)
