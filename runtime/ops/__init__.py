"""Op definitions, with a package for each family."""
