"""The user's facts: reading them, and the prompts that are made from them."""
