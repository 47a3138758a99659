"""The one training loop. A method supplies a `TrainStep`, and `run.tune` does the rest."""
