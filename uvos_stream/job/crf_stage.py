"""The CRF stage, which converts mask estimates to table rows."""

from collections.abc import Iterable

import pyarrow as pa

from uvos_stream.crf.postprocess import to_row
from uvos_stream.masks.row import ROW_SCHEMA
from uvos_stream.settings import CrfSettings
from uvos_stream.structures import MaskEstimate


def refine_estimates(
    estimates: Iterable[MaskEstimate], video: str, settings: CrfSettings
) -> pa.RecordBatch:
    """Refine `estimates` with the CRF, and return the rows of `video` as an Arrow record batch.

    The columnar format saves the driver from deserializing Python objects for each row.
    """
    rows = [to_row(estimate, video, settings).to_dict() for estimate in estimates]
    return pa.RecordBatch.from_pylist(rows, ROW_SCHEMA)
