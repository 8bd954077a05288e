"""The vision encoder, which makes a decoder's embeddings from images."""
