"""What can be measured of one checkpoint."""
