"""Reports, grants and reconciliation. No request passes through this package."""
