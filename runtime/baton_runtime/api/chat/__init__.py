"""From a chat's messages to a prompt."""
