"""A model's declared shapes are claims. Each version is run on example rows, to find how it can be served."""
