"""Language world models, composed into a frozen reasoner (WorMI)."""
