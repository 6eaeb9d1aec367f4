"""The run folder, which stores every measurement, and the code that reads and writes it."""
