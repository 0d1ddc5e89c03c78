"""Network definitions, the model file format, and the CPU and GPU inference runtimes."""
