"""Readers of other tools' logs and results, with a module for each format. `sources` chooses among them."""
