"""Importing and fingerprinting the functions and classes that users name."""
