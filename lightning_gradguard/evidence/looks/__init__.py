"""Looks at the numbers in a loss's graph, on the few batches whose graph is read. Each file reads one kind."""
