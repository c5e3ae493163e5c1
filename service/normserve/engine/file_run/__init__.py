"""The options and the implementation of `normserve run`."""
