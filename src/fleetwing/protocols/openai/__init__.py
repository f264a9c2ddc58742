"""The one translation between OpenAI's JSON bodies and our requests and results."""
