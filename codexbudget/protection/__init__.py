"""Selection of a project's masked and read-only paths, and redaction of its secret values."""

lazy from ._filename_patterns import is_secret_file as is_secret_file, is_secret_name as is_secret_name
lazy from ._import_guard import block_new_imports as block_new_imports
lazy from ._mount_placeholders import create_placeholders as create_placeholders
lazy from ._redactor import Redactor as Redactor
lazy from ._safe_open import (
    describe_os_error as describe_os_error,
    open_parent_directory as open_parent_directory,
    read_regular_file as read_regular_file,
)
lazy from ._scan import (
    MAX_PROTECTED_PATHS as MAX_PROTECTED_PATHS,
    Hazard as Hazard,
    Protection as Protection,
    find_new_hazards as find_new_hazards,
    normalize_path_spelling as normalize_path_spelling,
    scan_project as scan_project,
)
lazy from ._secret_extraction import extract_secret_values as extract_secret_values
lazy from ._secret_registry import SecretRegistry as SecretRegistry
lazy from ._shadow_directories import ShadowDirectoryStore as ShadowDirectoryStore
