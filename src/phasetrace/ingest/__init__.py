"""Taking in completions that were made elsewhere or earlier, with no model."""
