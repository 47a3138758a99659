"""Score a checkpoint: `tllm eval`."""
