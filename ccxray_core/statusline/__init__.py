"""Sample quotas through Claude Code's status line, for sessions that do not use the relay."""

lazy from ._setup import get_settings_path, install_wrapper, remove_wrapper

__all__ = ["get_settings_path", "install_wrapper", "remove_wrapper"]
