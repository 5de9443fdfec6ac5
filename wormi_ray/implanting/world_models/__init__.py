"""Language world models: training, hidden states and predictions."""
