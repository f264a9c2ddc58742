"""The intermediate representation: a model's forward pass as data, which every back end runs."""
