"""The read path: filters, aggregates, listings and search."""
