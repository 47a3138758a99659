"""Statements in added blocks: a gate for each subject, and one for each token that still misses."""
