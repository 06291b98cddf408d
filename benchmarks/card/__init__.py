"""Times the CUDA kernels on a card, without TensorFlow. `make gpu-check` runs these."""
