"""`baton serve`: a resource as processes on one host."""
