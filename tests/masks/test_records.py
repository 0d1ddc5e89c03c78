"""A job's record identifies the videos whose rows were computed with its settings."""

from dataclasses import replace
from pathlib import Path

import pytest

from uvos_stream.masks.reader import MaskTable


@pytest.mark.parametrize("table_name", ["table-format-1", "table-format-2"])
def test_settings_hash_matches_shard_plans_of_released_table(table_name):
    table = MaskTable(Path(__file__).parents[1] / "fixtures" / table_name)
    plan_hashes = {record.plan.settings_hash for record in table.records.values() if record.plan}
    assert plan_hashes == {table.job_record.settings_hash}
    modified_record = replace(
        table.job_record, mask_settings=table.job_record.mask_settings | {"find": ["person"]}
    )
    assert modified_record.settings_hash not in plan_hashes
