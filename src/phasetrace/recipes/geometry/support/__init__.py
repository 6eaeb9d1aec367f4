"""The tasks, trainings and longer lists of claims that the geometry recipes import. None of these is a recipe."""
