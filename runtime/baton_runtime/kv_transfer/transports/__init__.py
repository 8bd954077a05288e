"""The transports that read another process's staging memory."""
