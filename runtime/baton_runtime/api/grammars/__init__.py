"""Grammars for structured outputs: a builder, and the checks that run before a worker gets one."""
