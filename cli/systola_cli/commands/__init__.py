"""One module for each command, which holds a Click command of the same name."""
