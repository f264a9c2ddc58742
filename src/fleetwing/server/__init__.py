"""The HTTP server. `app` runs it, and its `routes` pass each generation request to `handler`."""
