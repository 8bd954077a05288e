"""The OpenAI routes: their request bodies and their replies."""
