"""Users' files, in any format, as checked records."""
