"""The command line: wiring only. Nothing here imports torch until a command runs."""
