"""A reader for each format of file that users bring."""
