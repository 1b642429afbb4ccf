"""The status document and its Prometheus form."""
