"""What every recipe uses to run, to judge its claims and to store them."""
