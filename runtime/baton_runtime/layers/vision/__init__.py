"""The encoder that turns images into a decoder's embeddings."""
