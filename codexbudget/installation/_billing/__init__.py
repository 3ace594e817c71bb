"""Evidence that usage is free, for free-only billing."""
