"""The OpenAI API as pure code: requests to token ids, and token ids to replies."""
