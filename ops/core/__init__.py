"""What every family shares. Internal, apart from `errors`."""
