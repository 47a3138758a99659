"""Run a model: `tllm generate` and `tllm chat`."""
