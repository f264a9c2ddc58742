"""The commands. Their modules import little at the top, so that `--help` and early errors come at once."""
