"""One reader for each kind of input file. Each gives a stack: samples along a new first axis."""
