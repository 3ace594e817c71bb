"""Code that the `codex-api` and `ccxray` commands share."""
