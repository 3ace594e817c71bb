"""The history's tables, row mapping and migrations."""
