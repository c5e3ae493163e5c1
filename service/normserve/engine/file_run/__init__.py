"""`normserve run`: its options, and its work."""
