import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uvos_stream.models.architecture import Architecture
from uvos_stream.models.window import create_window_rule
from uvos_stream.settings import WindowSettings


def create_rule(reference_kind=None, **window_options):
    """Return MANet's window rule for `reference_kind`, or RGBL's if it is None."""
    fields = {"name": "manet", "manet": {"reference": reference_kind}} if reference_kind else {}
    return create_window_rule(Architecture(**fields), WindowSettings(**window_options))


@pytest.mark.parametrize(
    ("reference_kind", "expected"),
    [(None, [12, 24, 36, 48]), ("first", [5]), ("previous", [24]), ("random", [12])],
)
def test_rgbl_selects_all_nearby_keyframes_and_manet_selects_one(reference_kind, expected):
    rule = create_rule(reference_kind)
    assert rule.select_positions(36, [12, 24, 36, 48], 5, lambda count: 0) == expected


@pytest.mark.parametrize("reference_kind", ["previous", "random"])
def test_reference_defaults_to_current_frame_without_earlier_keyframes(reference_kind):
    rule = create_rule(reference_kind)
    assert rule.select_positions(0, [0, 12], 0, lambda count: count - 1) == [0]


def test_anchors_are_evenly_spaced_for_rgbl_and_renewed_for_manet():
    shot = range(10, 70)
    assert create_rule(sampling="video", frames=3).get_anchor_positions(15, shot) == [20, 40, 60]
    assert create_rule("first").get_anchor_positions(65, shot) == [10]
    rule = create_rule("first", renew=25)
    anchors = [rule.get_anchor_positions(position, shot) for position in (24, 25, 69)]
    assert anchors == [[10], [25], [50]]


@settings(derandomize=True, database=None)
@given(st.data(), st.integers(0, 500), st.integers(1, 500), st.integers(1, 15), st.integers(1, 99))
def test_anchor_positions_are_within_shot(data, start, length, window_size, renew_interval):
    shot = range(start, start + length)
    position = data.draw(st.sampled_from(shot))
    for rule in (
        create_rule(sampling="video", frames=window_size),
        create_rule("first", renew=renew_interval),
    ):
        anchors = rule.get_anchor_positions(position, shot)
        assert rule.is_anchored
        assert anchors
        assert set(anchors) <= set(shot)


@pytest.mark.parametrize(
    ("reference_kind", "is_pair", "is_causal", "expected"),
    [
        (None, False, False, [[1, 1, 0], [1, 1, 0], [1, 1, 0]]),
        (None, False, True, [[1, 0, 0], [1, 1, 0], [1, 1, 0]]),
        ("first", False, False, [[1, 0, 0], [1, 0, 0], [1, 0, 0]]),
        ("first", True, True, [[0, 1, 0], [1, 0, 0], [1, 0, 0]]),
    ],
)
def test_clip_edges_exclude_attention_to_crops(reference_kind, is_pair, is_causal, expected):
    edges = create_rule(reference_kind).build_clip_edges(3, 2, is_pair=is_pair, is_causal=is_causal)
    assert edges.tolist() == expected
