"""The HTTP server. `launcher` runs the `app`, whose `routes` pass each generation request to `handler`."""
