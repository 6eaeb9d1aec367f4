"""How the variants and metrics of rows are spelt."""
