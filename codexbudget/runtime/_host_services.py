"""The host services of a running sandbox: the download proxy, secret polling and port forwarding."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Final

import anyio
import httpx

from ccxray_core.relay import open_upstream_client

from ..downloads import CertificateAuthority, DownloadProxy, RegistryCredential, read_registry_credentials
from ..errors import BudgetError
from ..protection import SecretRegistry
from ..sandbox import Channel, SandboxConnection
from ._budget import Budget

_MAX_WARNINGS: Final = 20
_MIN_POLL_INTERVAL_SECONDS: Final = 0.02
_MAX_POLL_INTERVAL_SECONDS: Final = 2
_POLL_SLEEP_TO_WORK_RATIO: Final = 20


class HostServices:
    """Serves one sandbox's downloads, polls its secret files and forwards its dev server port."""

    def __init__(
        self,
        budget: Budget,
        secrets: SecretRegistry,
        on_warning: Callable[[str], None],
        client: httpx.AsyncClient | None,
    ) -> None:
        self._budget, self._secrets, self._on_warning = budget, secrets, on_warning
        self._upstream = open_upstream_client(client)
        self.certificate_authority = CertificateAuthority(
            {host.partition(":")[0] for host in budget.policy.downloads.hosts}
        )
        self._registry_credentials: list[RegistryCredential] | None = None
        self._credentials_lock = anyio.Lock()
        self._reported_warnings: set[str] = set()

    async def serve_downloads(self, channel: Channel) -> None:
        """Serve one download proxy connection from the guest on `channel`."""
        async with self._credentials_lock:
            if self._registry_credentials is None:
                download_settings = self._budget.policy.downloads
                self._registry_credentials = await anyio.to_thread.run_sync(
                    read_registry_credentials, download_settings.pip_index_url, download_settings.npm_registry
                )
        get_policy = self._budget.installation.policy.get_effective
        proxy = DownloadProxy(
            self.certificate_authority.ssl_context,
            self._upstream,
            lambda: get_policy().downloads.hosts,
            self._redact_secrets,
            self._warn_once,
            self._registry_credentials,
        )
        await proxy.serve_connection(channel)

    @asynccontextmanager
    async def run_in_background(self, connection: SandboxConnection) -> AsyncIterator[None]:
        """Poll the secret files, and forward `sandbox.dev_port` if set, while the context is open."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._poll_secrets)
            if port := self._budget.policy.sandbox.dev_port:
                tasks.start_soon(self._forward_port, connection, port)
            yield
            tasks.cancel_scope.cancel()

    async def aclose(self) -> None:
        """Close the connections to the package hosts."""
        await self._upstream.aclose()

    async def _poll_secrets(self) -> None:
        """Refresh the secret values continuously, sleeping longer after a slower refresh.

        A refresh per request is not enough: a secret file can be created, read and deleted between two
        requests.
        """
        while True:
            started_at = anyio.current_time()
            with suppress(BudgetError):
                await anyio.to_thread.run_sync(self._secrets.get_redactor)
            interval_seconds = _POLL_SLEEP_TO_WORK_RATIO * (anyio.current_time() - started_at)
            await anyio.sleep(
                min(_MAX_POLL_INTERVAL_SECONDS, max(_MIN_POLL_INTERVAL_SECONDS, interval_seconds))
            )

    async def _forward_port(self, connection: SandboxConnection, port: int) -> None:
        """Listen on the host's loopback `port`, and proxy each client to the same port in the sandbox.

        If `port` cannot be bound, report a warning and return.
        """
        try:
            listener = await anyio.create_tcp_listener(local_host="127.0.0.1", local_port=port)
        except OSError:
            self._warn_once(
                f"Port {port} is in use, so it is not forwarded. Free it, or change sandbox.dev_port."
            )
            return
        async with listener:
            await listener.serve(partial(connection.forward_connection, port))

    async def _redact_secrets(self, value: Any) -> Any:
        return await anyio.to_thread.run_sync(self._secrets.redact, value)

    def _warn_once(self, message: str) -> None:
        """Report `message`, unless it is a duplicate or `_MAX_WARNINGS` have been reported."""
        if message not in self._reported_warnings and len(self._reported_warnings) < _MAX_WARNINGS:
            self._reported_warnings.add(message)
            self._on_warning(message)
