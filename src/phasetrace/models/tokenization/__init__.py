"""Encode texts and conversations as token ids, and decode sampled ids to text."""
