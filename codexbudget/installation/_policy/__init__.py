"""Storage, editing and team synchronization of the policy file."""
