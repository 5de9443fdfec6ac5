"""`wormi sweep`: hyperparameter search on a validation split, with artifacts shared among trials."""
