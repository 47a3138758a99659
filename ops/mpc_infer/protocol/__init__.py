"""Secret values and the gates on them, as each role runs them."""
