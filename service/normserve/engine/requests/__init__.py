"""From the fields of a request to a graph: schemas, names, and the list of broken rules."""
