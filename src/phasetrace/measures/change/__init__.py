"""How a model differs from a reference: in its features, its predictions and its weights."""
