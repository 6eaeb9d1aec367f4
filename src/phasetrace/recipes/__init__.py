"""The papers' experiments as short programs, called recipes, each with the claims that it tests.

To add one, write a module with a `RECIPE` in `geometry` or `rl`, and list it in `framework/catalogue.py`.
"""
