"""The KV store: its server, which runs Mooncake Store, and the client of one rank."""
