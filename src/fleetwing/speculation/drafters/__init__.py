"""The sources of draft tokens. Each is a `Drafter`."""
