"""Load and run language models. Other packages do so through `LM`."""
