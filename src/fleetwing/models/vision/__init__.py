"""Vision models: a tower, which is the Program's encoder, before the text model of another family."""
