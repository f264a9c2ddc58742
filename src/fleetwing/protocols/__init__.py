"""Wire protocols. Each parses a body into a request, and writes a reply from what the engine gives."""
