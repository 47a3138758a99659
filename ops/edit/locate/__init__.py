"""Locate-then-edit: EAMET, MEMIT and AlphaEdit, and last-layer refinement."""
