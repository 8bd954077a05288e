"""Chat messages, chat templates and control tokens."""
