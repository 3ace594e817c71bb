"""Sandboxes that run commands with no network access, and the tunnel that connects them to the host."""

lazy from . import layout as layout
lazy from ._backend import (
    AUTO_BACKENDS,
    BACKEND_CHOICES,
    choose_backend as choose_backend,
    probe_backends as probe_backends,
)
lazy from ._backends._cleanup import remove_sandbox_resources as remove_sandbox_resources
lazy from ._backends._sbx import UnsafeSbxSetting, find_unsafe_sbx_settings
lazy from ._connection import (
    CommandStreams as CommandStreams,
    SandboxConnection as SandboxConnection,
    open_sandbox as open_sandbox,
)
lazy from ._exit_status import (
    TIMEOUT_EXIT_STATUS as TIMEOUT_EXIT_STATUS,
    get_spawn_error_status as get_spawn_error_status,
)
lazy from ._mounts import (
    create_sandbox_spec as create_sandbox_spec,
    find_import_roots as find_import_roots,
    find_package_directories as find_package_directories,
    get_python_prefixes as get_python_prefixes,
)
lazy from ._terminal import attach_terminal as attach_terminal
lazy from ._tunnel import (
    Channel as Channel,
    ChannelHandler as ChannelHandler,
    Tunnel as Tunnel,
    TunnelError as TunnelError,
    TunnelService as TunnelService,
    splice as splice,
)

__all__ = ["AUTO_BACKENDS", "BACKEND_CHOICES", "UnsafeSbxSetting", "find_unsafe_sbx_settings"]
