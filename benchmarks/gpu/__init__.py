"""`gpu`, and its parts."""
