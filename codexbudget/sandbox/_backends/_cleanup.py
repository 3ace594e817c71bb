"""Removal of the containers, virtual machines and images that codexbudget created, and no others."""

from collections.abc import Collection
from contextlib import suppress

from ...errors import SandboxError
from ...policy import SandboxSettings
from ._docker import DockerBackend, open_docker_client
from ._image import IMAGE_TAG_PATTERN
from ._sbx import remove_sbx_resources


def remove_sandbox_resources(launch_ids: Collection[str]) -> list[str]:
    """Remove the sandboxes of the given launches, and codexbudget's unused images and templates.

    Args:
        launch_ids: The ids of the launches whose sandboxes are removed.

    Returns:
        A description of each removed resource, for display.

    Raises:
        SandboxError: Docker is running but failed to list its images.
    """
    docker_resources = (
        []
        if DockerBackend(SandboxSettings(), ()).get_unavailable_reason()
        else _remove_docker_resources(launch_ids)
    )
    return [*docker_resources, *remove_sbx_resources(launch_ids)]


def _remove_docker_resources(launch_ids: Collection[str]) -> list[str]:
    removed_resources = []
    for name in (f"codexbudget-{launch_id}" for launch_id in launch_ids):
        with suppress(SandboxError), open_docker_client() as client:
            client.api.remove_container(name, force=True)
            removed_resources.append(f"the container {name}")
    with open_docker_client() as client:
        tags = [tag for image in client.api.images("codexbudget-sandbox") for tag in image["RepoTags"] or ()]
    for tag in filter(IMAGE_TAG_PATTERN.fullmatch, tags):
        # Without `force`, Docker refuses to remove an image that another installation's container uses.
        with suppress(SandboxError), open_docker_client() as client:
            client.api.remove_image(tag)
            removed_resources.append(f"the image {tag}")
    return removed_resources
