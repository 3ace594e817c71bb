"""The sandbox's access to package hosts: a TLS-terminating proxy that forwards only GET and HEAD."""

lazy from ._certificate_authority import CertificateAuthority as CertificateAuthority
lazy from ._host_discovery import discover_download_hosts as discover_download_hosts
lazy from ._package_manager_config import (
    RegistryCredential as RegistryCredential,
    read_registry_credentials as read_registry_credentials,
)
lazy from ._proxy import DownloadProxy as DownloadProxy, build_proxy_environment as build_proxy_environment
