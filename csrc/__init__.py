"""C++ and CUDA sources. `tllm.ops.core.native` builds them on first use."""
