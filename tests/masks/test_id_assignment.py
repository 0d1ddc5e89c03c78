from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tables import create_mask_row
from uvos_stream.masks.id_assignment import IdAssigner

FRAMES_STRATEGY = st.lists(
    st.tuples(st.lists(st.integers(1, 7), unique=True), st.booleans()), max_size=8
)


def create_keyed_row(keys, cut=False):
    """Return a row with one subject for each of `keys`, whose id and label are that key."""
    row = create_mask_row("a", 0, np.arange(len(keys) + 1)[None], cut=cut)
    pairs = zip(row.subjects, keys, strict=True)
    return replace(
        row, subjects=tuple(replace(subject, id=key, label=str(key)) for subject, key in pairs)
    )


@settings(derandomize=True, deadline=None, max_examples=50)
@given(FRAMES_STRATEGY)
def test_ids_are_unique_per_shot_and_key_in_order_of_first_appearance(frames):
    assigner = IdAssigner()
    shot_index = 0
    expected_ids = {}
    for keys, is_cut in frames:
        # Rebuild the assigner from its fields, as a resumed job does.
        assigner = IdAssigner(dict(assigner.ids_by_key), assigner.next_id)
        subjects = assigner.assign_ids(create_keyed_row(keys, is_cut)).subjects
        shot_index += is_cut
        expected = [
            (expected_ids.setdefault((shot_index, key), len(expected_ids) + 1), str(key))
            for key in keys
        ]
        assert [(subject.id, subject.label) for subject in subjects] == sorted(expected)


def test_discarded_key_receives_new_id_when_it_reappears():
    assigner = IdAssigner()
    assigner.assign_ids(create_keyed_row([7, 8, 9]))
    assigner.retain_keys({8})
    assert assigner.ids_by_key == {8: 2}
    assert [subject.id for subject in assigner.assign_ids(create_keyed_row([7, 8])).subjects] == [
        2,
        4,
    ]


def test_assign_ids_reserves_hint_ids_and_keeps_first_labels():
    def create_row(*keys_and_labels):
        row = create_mask_row("a", 1, np.arange(1, len(keys_and_labels) + 1)[None])
        subjects = (
            replace(subject, id=key, label=label)
            for subject, (key, label) in zip(row.subjects, keys_and_labels, strict=True)
        )
        return replace(row, cut=False, subjects=tuple(subjects))

    assigner = IdAssigner(reserved_ids={1, 3})
    rows = create_row((-3, None), (8, "dog"), (9, "cat")), create_row((8, "cat"), (-1, "hinted"))
    assert [
        [(subject.id, subject.label) for subject in assigner.assign_ids(row).subjects]
        for row in rows
    ] == [
        [(2, "dog"), (3, None), (4, "cat")],
        [(1, "hinted"), (2, "dog")],
    ]
