import pytest

from uvos_stream.errors import UsageError
from uvos_stream.models.onnx_cache import compile_missing_graphs


def test_exporter_does_not_import_from_working_directory(tmp_path, monkeypatch):
    """Use `onnx_graph` as a stub exporter, because it imports numpy but not torch."""
    (tmp_path / "numpy.py").write_text("open('imported', 'w')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compile_missing_graphs([tmp_path / "missing.onnx"], "onnx_graph", "rgbl")
    assert not (tmp_path / "imported").exists()


def test_exporter_runs_only_if_a_graph_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compile_missing_graphs([tmp_path], "no_such_exporter", "rgbl")
    with pytest.raises(UsageError, match="Cannot compile rgbl: the exporter exited with status 1"):
        compile_missing_graphs([tmp_path, tmp_path / "missing.onnx"], "no_such_exporter", "rgbl")
