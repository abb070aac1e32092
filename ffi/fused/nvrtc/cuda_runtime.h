// NVRTC declares what the kernels need of this header by itself.
