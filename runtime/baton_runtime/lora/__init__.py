"""LoRA adapters: reading them, and applying each token's own."""
