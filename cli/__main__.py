"""`python -m tllm.cli`, which is also what torchrun starts."""

from tllm.cli.app import main

main()
