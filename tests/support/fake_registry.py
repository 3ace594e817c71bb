"""A package registry on loopback, with one Python and one npm package, and a client that connects to it."""

import hashlib
import io
import json
import ssl
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from codexbudget.downloads import CertificateAuthority

HOST, FILES = "index.test", "files.test"
DOWNLOADS = {
    "hosts": [HOST, FILES],
    "pip_index_url": f"https://{HOST}/simple",
    "npm_registry": f"https://{HOST}/",
}
WHEEL = "tiny-1.0-py3-none-any.whl"


def build_pages():
    """Return the content type and body of each of the registry's paths."""
    wheel, tarball = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "ANSWER = 42\n")
        archive.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr(
            "tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr("tiny-1.0.dist-info/RECORD", "")
    manifest = {"name": "tiny", "version": "1.0.0", "bin": {"tiny": "cli.js"}}
    scripts = {"index.js": "module.exports = 43", "cli.js": "#!/usr/bin/env node\nconsole.log(44)"}
    with tarfile.open(fileobj=tarball, mode="w:gz") as archive:
        for name, text in {"package.json": json.dumps(manifest), **scripts}.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    version = manifest | {"dist": {"tarball": f"https://{FILES}/tiny.tgz"}}
    packument = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    digest = hashlib.sha256(wheel.getvalue()).hexdigest()
    index_page = "text/html", f'<a href="https://{FILES}/{WHEEL}#sha256={digest}">{WHEEL}</a>'.encode()
    return {
        "/simple/tiny/": index_page,
        "/simple/pip/": index_page,
        f"/{WHEEL}": ("application/zip", wheel.getvalue()),
        "/tiny": ("application/json", json.dumps(packument).encode()),
        "/tiny.tgz": ("application/gzip", tarball.getvalue()),
    }


class LoopbackTransport(httpx.AsyncHTTPTransport):
    """Connects every host name to the fake registry, and still verifies its certificate."""

    async def handle_async_request(self, request):
        request.extensions = {**request.extensions, "sni_hostname": request.url.host}
        request.url = request.url.copy_with(host="127.0.0.1", port=self.port)
        return await super().handle_async_request(request)


@contextmanager
def serve_registry():
    """Run the registry. If its `logins` is not empty, it lists the accepted `authorization` values."""
    pages, authority = build_pages(), CertificateAuthority([HOST, FILES, "localhost"])

    class RequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.received.append(f"{self.requestline}\n{self.headers}")
            content_type, body = pages.get(self.path, ("text/plain", b""))
            if server.logins and self.headers["authorization"] not in server.logins:
                return self.send_error(401)
            self.send_response(200 if body else 404)
            self.send_header("content-type", content_type)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            return self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        server.socket = authority.ssl_context.wrap_socket(server.socket, server_side=True)
        transport = LoopbackTransport(verify=ssl.create_default_context(cadata=authority.certificate))
        transport.port = server.server_port
        server.received, server.certificate, server.logins = [], authority.certificate, ()
        server.client = httpx.AsyncClient(transport=transport)
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()
