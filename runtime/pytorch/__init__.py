"""The PyTorch front end, which turns a program into a graph. Only `sources` can be imported without PyTorch."""
