"""Serves the page's static files from memory.

The files are read once, so a package upgrade under a running hub cannot mix two versions.
"""

import base64
import hashlib
import json
import posixpath
import re
from pathlib import Path
from string import Template
from typing import Final

from aiohttp import web

_PAGE_DIRECTORY: Final = Path(__file__).with_name("page")
_CONTENT_TYPES: Final = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_VENDOR_MODULES: Final = {"preact": "preact", "preact/hooks": "preact-hooks", "htm": "htm", "uplot": "uplot"}
_STYLESHEETS: Final = ["vendor/uplot"] + [
    f"styles/{name}"
    for name in ("theme", "base", "shell", "components", "charts", "columns", "turn", "pages")
]


def _find_static_imports(contents: dict[str, bytes], *entry_modules: str) -> list[str]:
    """Return `entry_modules` and the modules that they transitively import by relative path."""
    module_paths = list(entry_modules)
    for module_path in module_paths:
        for specifier in re.findall(r'from "(\..*?)";', contents[module_path].decode()):
            if (imported_path := posixpath.normpath(f"{module_path}/../{specifier}")) not in module_paths:
                module_paths.append(imported_path)
    return module_paths


class StaticFiles:
    """The index page with its content security policy, and the assets under a content-hashed URL."""

    def __init__(self) -> None:
        paths = sorted(path for path in _PAGE_DIRECTORY.rglob("*") if path.suffix in _CONTENT_TYPES)
        contents = {path.relative_to(_PAGE_DIRECTORY).as_posix(): path.read_bytes() for path in paths}
        contents["styles.css"] = b"\n".join(contents.pop(f"{name}.css") for name in _STYLESHEETS)
        # The URL prefix is a hash of the contents, so a browser can cache each file indefinitely.
        url_prefix = f"/static/{hashlib.sha256(b''.join(contents.values())).hexdigest()[:12]}"
        self._contents_by_url = {f"{url_prefix}/{name}": content for name, content in contents.items()}
        vendor_paths = {name: f"vendor/{file_stem}.js" for name, file_stem in _VENDOR_MODULES.items()}
        import_map = json.dumps(
            {"imports": {name: f"{url_prefix}/{path}" for name, path in vendor_paths.items()}}
        )
        # Preloading saves the browser one round trip for each level of the import graph.
        preloaded_modules = [*vendor_paths.values(), *_find_static_imports(contents, "start.js", "main.js")]
        preload_links = "\n".join(
            f'<link rel="modulepreload" href="{url_prefix}/{name}">' for name in preloaded_modules
        )
        template = Template((_PAGE_DIRECTORY / "index.html").read_text("utf-8"))
        self._index_html = template.substitute(root=url_prefix, imports=import_map).replace(
            "<!-- preloads -->", preload_links
        )
        import_map_hash = base64.b64encode(hashlib.sha256(import_map.encode()).digest()).decode()
        self._content_security_policy = (
            f"default-src 'none'; script-src 'self' 'sha256-{import_map_hash}'; style-src 'self'; "
            "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
            "frame-ancestors 'none'; require-trusted-types-for 'script'"
        )

    def build_response(self, path: str) -> web.Response:
        """Return the index page or the asset at the URL path `path`, or a 404 response."""
        if path == "/":
            headers = {"content-security-policy": self._content_security_policy}
            return web.Response(text=self._index_html, content_type="text/html", headers=headers)
        if path not in self._contents_by_url:
            return web.Response(status=404, text="Page not found.\n")
        return web.Response(
            body=self._contents_by_url[path],
            content_type=_CONTENT_TYPES[Path(path).suffix],
            charset="utf-8",
            headers={"cache-control": "private, max-age=31536000, immutable"},
        )
