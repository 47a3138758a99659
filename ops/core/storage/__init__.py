"""What tllm keeps on disk, and how it is written: caches, lineage and the owner's state."""
