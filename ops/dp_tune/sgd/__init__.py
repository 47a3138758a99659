"""DP-SGD: per-sample gradients, clipping and noise."""
