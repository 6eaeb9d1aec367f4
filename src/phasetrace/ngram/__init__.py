"""Suffix-array indexes of a corpus, in infini-gram's format, and the n-gram statistics that they give."""
