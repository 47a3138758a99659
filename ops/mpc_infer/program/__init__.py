"""A transformer as a program of gates, and the calibration that sizes it."""
