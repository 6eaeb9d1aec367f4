"""The experiments on RL after next-token prediction (Tsilivis et al.). Each module here is one recipe."""
