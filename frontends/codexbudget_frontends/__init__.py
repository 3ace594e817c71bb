"""The front ends, each of which parses arguments, calls the public API and renders the result."""
