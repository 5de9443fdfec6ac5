"""Agent evaluation: batched rollouts, metrics and confidence intervals."""
