"""The C driver, and what writes a model as C. Private."""
