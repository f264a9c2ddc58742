"""The HTTP server. `app.create_app` makes the ASGI application, and `running.serve` runs it."""
