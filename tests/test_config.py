import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from uvos_stream.config import build_settings, parse_overrides, read_yaml
from uvos_stream.errors import UsageError
from uvos_stream.job.settings import JobSettings
from uvos_stream.live.server.settings import ServeSettings
from uvos_stream.parsing.yaml_text import format_yaml
from uvos_stream.settings import Settings
from uvos_stream.train.recipe import Recipe

SETTINGS_YAML = "preset: fast\ncrf:\n  backend: none  # café\nlooks.margin: 0.3\n"


def test_precedence_is_overrides_then_file_then_preset(tmp_path):
    (tmp_path / "job.yaml").write_text(SETTINGS_YAML, "utf-8")
    loaded_settings = Settings.from_layers(
        tmp_path / "job.yaml", parse_overrides(["looks.margin=0.1"])
    )
    assert (loaded_settings.crf.backend, loaded_settings.looks.margin) == ("none", 0.1)
    assert (
        loaded_settings.looks.per_second
        == Settings.from_layers(None, {"preset": "fast"}).looks.per_second
    )
    assert loaded_settings.looks.per_second != Settings().looks.per_second


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_accepts_bom_utf16_and_crlf(tmp_path, encoding):
    (tmp_path / "clean.yaml").write_text(SETTINGS_YAML, "utf-8")
    (tmp_path / "saved.yaml").write_text(SETTINGS_YAML, encoding, newline="\r\n")
    assert Settings.from_layers(tmp_path / "saved.yaml") == Settings.from_layers(
        tmp_path / "clean.yaml"
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("crf.backnd=none", "Did you mean crf.backend"),
        ("crf_backend=none", "Did you mean crf.backend"),
        ("side=360", r"Did you mean decode.side\?"),
        ("look.margn=0", "Did you mean looks.margin"),
        ("modle=manet", "Did you mean model"),
        ("looks.speed=2", "speed. The group looks has: looks.per_second, "),
        ("subjects.min=2", "min. The group subjects has"),
        ("threshold=0.5", "threshold. The settings and their groups are: model, preset"),
        ("crf=none", "Set one of: crf.backend"),
        ("crf.backend=slow", "crf.backend: Input should be"),
        ("preset=quick", "Choose one of: fast"),
        ("roi=[0.5, 0, 0.6, 1]", "inside the frame"),
        ("looks.per_second=.nan", "looks.per_second"),
        ("margin", "KEY=VALUE"),
    ],
)
def test_invalid_override_error_names_setting(override, message):
    with pytest.raises(UsageError, match=message):
        Settings.from_layers(None, parse_overrides([override]))


def load_job_settings(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text, "utf-8")
    return JobSettings.from_layers(tmp_path / "job.yaml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("start: 010\nend: 0100", {"start": 10, "end": 100}),
        ("start: 00:30\nend: 1:30", {"start": 30, "end": 90}),
        ("start: 30s\nend: 01:02:03.5", {"start": 30, "end": 3723.5}),
        ("workers.hang_s: 2:00", {"workers.hang_s": 120}),
        ("looks.skip_unchanged: off", {"looks.skip_unchanged": False}),
        ("looks: {margin: 1e-4}\nlooks.spare: 1", {"looks.margin": 0.0001, "looks.spare": 1}),
        ("shard: {<<: {frames: 1, retries: 1}, frames: 2}", {"shard": {"frames": 2, "retries": 1}}),
        ("find: |\n  person\n  red car\n", {"find": ["person", "red car"]}),
        ("find: person,\n  red car", {"find": ["person", "red car"]}),
        ("find: >\n  red car\n", {"find": ["red car"]}),
        ("find: 人\N{FULLWIDTH COMMA}狗、猫", {"find": ["人", "狗", "猫"]}),
        ("find: person; deer", {"find": ["person", "deer"]}),
    ],
)
def test_yaml_values_parse_to_expected_settings(tmp_path, text, expected):
    assert load_job_settings(tmp_path, text) == JobSettings.from_layers(None, expected)


def build_alias_bomb(template):
    aliases = (",".join([f"*a{level}"] * 9) for level in range(12))
    lines = (f"a{level}: &a{level} {template % text}" for level, text in enumerate(aliases, 1))
    return "\n".join(["a0: &a0 {x: 1}", *lines])


INVALID_FILES = {
    "repeated group": (
        "looks: {spare: 1}\nfps: 2\nlooks: {}",
        "line 3: the key looks repeats line 1",
    ),
    "nested and dotted": ("crf:\n  backend: none\ncrf.backend: fast", "crf.backend repeats line 2"),
    "repeated beside a merge": ("<<: {gpus: 1}\nfps: 1\nfps: 2", "fps repeats line 2"),
    "yes for a number": ("fps: yes", "fps: Input should be a valid number"),
    "false for text prompts": ("find: false", "find: expected text prompts"),
    "invalid clock time": ("start: 1:75", "start: expected seconds"),
    "huge integer": ("gpus: " + "9" * 400, "gpus: the number is too large"),
    "huge key": ("? 0x" + "f" * 5000, "a key of up to 256 characters"),
    "folded text prompts": ("find:\n  person\n  deer", "line 2: .* commas"),
    "folded block": ("find: >\n  person\n  deer", "line 1: .* commas"),
    "CJK comma in a list": ("find: [人、狗]", "does not separate list items"),
    "alias bomb": (build_alias_bomb("[%s]"), "aliases expand"),
    "merge bomb": (build_alias_bomb("{<<: [%s]}"), "aliases expand"),
    "recursive alias": ("find: &a [*a]", "more than 32 levels"),
    "deep nesting": ("find: " + "[" * 100, "more than 32 levels"),
    "large file": ("#" * 300_000, "limit of 256 kB"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_load_rejects_invalid_file_with_cause(tmp_path, case):
    text, message = INVALID_FILES[case]
    with pytest.raises(UsageError, match=message):
        load_job_settings(tmp_path, text)


def test_duplicate_key_error_omits_values():
    with pytest.raises(UsageError, match="door repeats") as error_info:
        parse_overrides(["cameras.pull={door: 'rtsp://me:secret@a/', door: 'rtsp://me:secret@b/'}"])
    assert "secret" not in str(error_info.value)


@pytest.mark.parametrize(
    ("section", "override"),
    [
        (JobSettings, "fps=true"),
        (JobSettings, "start=false"),
        (JobSettings, "shard.frames=true"),
        (JobSettings, "roi=[0, 0, true, 1]"),
        (ServeSettings, "limits.streams=true"),
        (Recipe, "model.nodes=true"),
        (Recipe, "data.sets=[{repeat: true}]"),
    ],
)
def test_numeric_setting_rejects_boolean(section, override):
    with pytest.raises(UsageError, match="expected a number, not true or false"):
        build_settings(section, parse_overrides([override]))


def test_overrides_apply_in_order_and_reject_duplicates():
    overrides = ["looks.spare=0.1", "looks={spare: 0.2}", "looks.spare=0.3"]
    assert build_settings(Settings, parse_overrides(overrides)).looks.spare == 0.3
    with pytest.raises(UsageError, match="--set looks is repeated"):
        parse_overrides(["looks={spare: 0.2}", "looks={margin: 0.2}"])


def test_text_prompt_list_items_are_not_split_on_separators():
    text_prompts = ("人、狗", "cat; dog")
    assert Settings.from_layers(None, {"find": list(text_prompts)}).find == text_prompts
    assert (
        Settings.from_layers(None, parse_overrides(['find=["人、狗", "cat; dog"]'])).find
        == text_prompts
    )


AMBIGUOUS_STRINGS = [
    "no",
    "Y",
    "Off",
    "null",
    "~",
    "010",
    "09",
    "0o7",
    "1e3",
    "1:30",
    "<<",
    "=",
    "",
]


@settings(derandomize=True, database=None, max_examples=100, deadline=None)
@given(st.lists(st.text() | st.integers() | st.floats(allow_nan=False) | st.booleans()))
def test_format_yaml_round_trips_in_yaml_1_1_and_1_2(tmp_path_factory, values):
    data = {"values": [*values, 1e-5], "names": dict(enumerate(AMBIGUOUS_STRINGS)), "no": None}
    path = tmp_path_factory.getbasetemp() / "formatted.yaml"
    path.write_text(format_yaml(data), "ascii")
    assert read_yaml(path) == yaml.safe_load(path.read_text()) == data
    assert list(read_yaml(path)) == list(data)


YAML_FRAGMENTS = [
    "crf",
    "looks",
    "roi",
    "margin",
    ".",
    ": ",
    "\n",
    "  ",
    "[",
    "]",
    "{",
    "}",
    "&a ",
    "*a",
]
YAML_FRAGMENTS += [
    "1",
    "-",
    "? ",
    "!!binary ",
    "!!int ",
    "!!bool ",
    "!!timestamp ",
    "<<",
    "2001-13-45",
    ",",
]


@settings(derandomize=True, database=None, max_examples=400, deadline=None)
@given(st.lists(st.sampled_from(YAML_FRAGMENTS), max_size=12).map("".join))
def test_load_returns_settings_or_raises_usage_error_for_any_text(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(text)
    try:
        result = Settings.from_layers(path)
    except UsageError as error:
        result = error
    assert isinstance(result, Settings | UsageError)
