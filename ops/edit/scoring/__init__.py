"""How an edit is probed, judged and reported."""
