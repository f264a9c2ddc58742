"""One model on two machines: the edge runs the first and last layers, and the cloud those between."""
