"""Models in the service's cache and on the hub."""
