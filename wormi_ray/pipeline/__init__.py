"""The run directory and the commands that build, modify and evaluate it, independent of the method."""
