"""Numbers about the rollouts and logs of RL: scores, the audit of a reward, where a gain came from, and warnings."""
