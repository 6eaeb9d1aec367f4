"""The tasks that come with phasetrace."""
