"""The worker process: its sockets, its role and its life cycle."""
