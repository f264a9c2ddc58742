"""Wire protocols. `common/protocol.py` says what one is, and `registry.py` lists those that are served."""
