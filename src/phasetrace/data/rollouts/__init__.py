"""Readers of the rollouts that other tools save. Each nested format has a module that turns it into plain rows."""
