"""Finding text, and not tokens, in an index: phrases, their documents, test problems and copied spans."""
