"""From Kubernetes objects to the observed state of a resource."""
