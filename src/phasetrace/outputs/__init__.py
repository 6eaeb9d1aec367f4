"""Write the output files that users name, under one rule for what those may overwrite."""
