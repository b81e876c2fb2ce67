"""Files, devices, process groups and CUDA graphs."""
