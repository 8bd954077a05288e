"""What routers and workers agree on: their messages, connections and block hashes. No torch."""
