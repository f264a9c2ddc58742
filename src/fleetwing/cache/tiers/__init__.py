"""Where blocks come from when no pool has them: a folder on disk, or another replica."""
