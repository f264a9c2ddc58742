"""OpenAI's chat and completions protocols, for the server and for batch files alike."""
