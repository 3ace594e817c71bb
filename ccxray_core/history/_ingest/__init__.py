"""The write path: transcript import, row merging and text indexing."""
