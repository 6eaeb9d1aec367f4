"""Figures and tables for papers, of the metrics that the user chooses."""
