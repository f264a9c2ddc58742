"""From text and messages to the engine's requests, and from its tokens to results and streams."""
