"""The `retire` command, which uninstalls sandboxes and images and archives the state directory."""

import click

from ccxray_core import escape_for_display
from codexbudget import Installation
from codexbudget.installation import choose_archive_path, uninstall

from ._prompts import require_confirmation


@click.command()
@click.option("--delete-keys", is_flag=True, help="Exclude the stored keys from the archive.")
@click.option("--yes", "-y", is_flag=True, help="Retire without prompting.")
def retire(delete_keys: bool, yes: bool) -> None:
    """Remove codexbudget's sandboxes and images, and archive the state. Projects are not changed."""
    installation = Installation()
    archive_directory = choose_archive_path(installation)
    print(
        "This stops every launch, removes codexbudget's sandboxes, images and shadow directories, and moves\n"
        f"  {escape_for_display(installation.path, 4096)}\nto\n"
        f"  {escape_for_display(archive_directory, 4096)}"
    )
    if not yes:
        require_confirmation("Retire this installation?", "--yes")
    result = uninstall(installation, delete_keys=delete_keys)
    for description in result.removed_resources:
        print(f"Removed {description}.")
    print("Archived. To restore the installation, move the archive back to its original path.")
    if result.archived_key_names:
        print(f"The archive still contains the keys for {', '.join(result.archived_key_names)}.")
    print("A key stays valid until you revoke it at its provider.")
