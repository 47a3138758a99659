"""How each method takes a step, and when it stops."""
