"""Reading the rollouts that other tools saved, and scoring them by their own reward or by a grader."""
