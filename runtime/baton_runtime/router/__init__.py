"""The process that clients talk to. `exchange` follows one request from its body to its last token."""
