"""Running CUDA: NVRTC or nvcc compiles, and NVIDIA's driver library loads and launches."""
