"""The pipeline stages that build and load a run of the search method."""
