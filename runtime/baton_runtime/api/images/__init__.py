"""From a chat's `image_url` parts to the pixels and the tokens that a model takes."""
