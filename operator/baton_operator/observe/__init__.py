"""The observed state of a resource, derived from Kubernetes objects and router reports. No I/O."""
