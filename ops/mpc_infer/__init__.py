"""Two-party private inference."""
