"""Writing and checking the grammars that structured outputs are held to."""
