"""The kernel IR: expressions, index arithmetic and loop nests, for every back end."""
