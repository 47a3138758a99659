"""Whether one checkpoint descends from another, from their weights alone."""
