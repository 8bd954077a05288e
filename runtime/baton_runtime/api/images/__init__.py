"""Image preprocessing: from a chat's `image_url` parts to a model's pixels and tokens."""
