"""`fleetwing train-draft`: an EAGLE3 head that learns from a model's own answers."""
