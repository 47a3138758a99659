"""Load a model, run it, score text with it, and save it."""
