"""The operations behind the commands: one package per family, all built on `core`."""
