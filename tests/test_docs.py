"""Checks the manual's settings tables, file paths and links against the repository."""

import re
from functools import reduce
from pathlib import Path

import pytest
import yaml

from uvos_stream.config import iter_setting_keys
from uvos_stream.job.settings import JobSettings
from uvos_stream.train.recipe import Recipe

ROOT = Path(__file__).parents[1]


def read_page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "section"), [("settings.md", JobSettings), ("training.md", Recipe)]
)
def test_settings_tables_list_every_key_with_its_default(name, section):
    rows = re.findall(r"^\| `([\w.]+)` \| (?:unset|`([^`]*)`) \|", read_page(name), re.M)
    defaults = section().model_dump(mode="json")
    assert {key: yaml.safe_load(default) for key, default in rows} == {
        key: reduce(dict.get, key.split("."), defaults) for key in iter_setting_keys(section)
    }


def test_architecture_page_paths_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", read_page("architecture.md"))
    missing_paths = {path for path in paths if not (ROOT / "uvos_stream" / path).exists()}
    assert len(paths) > 20
    assert missing_paths == {"uvos_stream/"}


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_resolve_to_existing_files_and_headings():
    links = [
        (page.parent / target if target else page, anchor)
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
        for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8"))
    ]
    broken_links = [
        (path, anchor)
        for path, anchor in links
        if not path.exists() or (anchor and anchor not in list_anchors(path))
    ]
    assert len(links) > 50
    assert broken_links == []
