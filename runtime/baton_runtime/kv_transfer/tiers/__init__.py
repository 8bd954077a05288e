"""The cache tiers beyond the device: host memory, and the store that workers share."""
