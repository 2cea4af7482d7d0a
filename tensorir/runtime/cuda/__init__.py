"""CUDA, through pycuda or through NVRTC and cuda-bindings."""
