"""`compare`, and the engines that it times. Each engine is a program of its own."""
