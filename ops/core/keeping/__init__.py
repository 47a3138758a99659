"""What it takes to keep a lineage's claims while its weights change."""
