"""Turns the fields of a request into a graph, and lists the rules that the request breaks."""
