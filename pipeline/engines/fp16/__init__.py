"""`precision: fp16`: which of a graph's operations can take it, and the graph with those converted."""
