"""The one training loop. A method supplies a `Rule`, and `run.tune` does the rest."""
