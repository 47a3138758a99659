"""Forgetting by name: the sets that are drawn out of a model, and the report on them."""
