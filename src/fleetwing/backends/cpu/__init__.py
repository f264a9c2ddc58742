"""The CPU back end: Python lays out memory and lowers the Program once, and native code replays it."""
