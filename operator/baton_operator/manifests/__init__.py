"""The Kubernetes objects that make up a resource. Pure functions."""
