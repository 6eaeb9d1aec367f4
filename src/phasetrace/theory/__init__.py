"""The two papers' linear models and closed-form predictions, in NumPy. The recipes test their claims with these."""
