"""Keys and suspects, for watermarks and fingerprints."""
