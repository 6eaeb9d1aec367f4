"""The samples of texts or token ids on which every checkpoint is measured."""
