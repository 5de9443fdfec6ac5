"""Public datasets of the environments: default directories, downloads and completeness checks."""
