"""Read and write each kind of file inside a run's folder."""
