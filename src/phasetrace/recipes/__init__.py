"""The papers' experiments as short programs, each with the claims that it tests."""
