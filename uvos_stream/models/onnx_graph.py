"""A callable wrapper for an ONNX Runtime inference session."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray


class OnnxGraph:
    def __init__(self, path: Path, thread_count: int, *, use_memory_arena: bool = True) -> None:
        """Load the graph at `path`. `use_memory_arena` retains buffers between calls, for speed."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.enable_cpu_mem_arena = use_memory_arena
        options.log_severity_level = 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.input_names = [argument.name for argument in self.session.get_inputs()]

    def __call__(self, **inputs: NDArray[Any]) -> list[Any]:
        # The exporter removes inputs that a head variant does not use, so extra ones are ignored.
        return self.session.run(None, {name: inputs[name] for name in self.input_names})
