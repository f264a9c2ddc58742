"""What every protocol shares: the neutral request, the events of a reply, and the checks of JSON."""
