"""Find a checkpoint and check it from its files, without torch."""
