"""A corporate certificate authority with incomplete extensions, which the agents accept."""

import json
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding

from codexbudget.certificates import encode_private_key, generate_private_key, load_server_context


class CorporateAuthority:
    """A CA whose basic constraints are not critical and which has no key usage.

    Attributes:
        ca_file: The path of the CA's certificate.
        server_certificate: The PEM certificate that it issued for `localhost` and `docs.test`.
        server_context: The TLS server context that presents `server_certificate`.
    """

    def __init__(self, directory):
        ca_key, server_key = generate_private_key(), generate_private_key()

        def issue_certificate(common_name, key, *extensions):
            issuer, subject = (
                x509.Name.from_rfc4514_string(f"CN={name}") for name in ("Company", common_name)
            )
            validity = datetime.now(UTC) - timedelta(days=1), datetime.now(UTC) + timedelta(days=1)
            builder = x509.CertificateBuilder(
                issuer, subject, key.public_key(), x509.random_serial_number(), *validity
            )
            for extension in (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), *extensions):
                builder = builder.add_extension(extension, critical=False)
            return builder.sign(ca_key, SHA256()).public_bytes(Encoding.PEM).decode()

        self.ca_file = directory / "company.pem"
        self.ca_file.write_text(issue_certificate("Company", ca_key, x509.BasicConstraints(True, None)))
        self.server_certificate = issue_certificate(
            "localhost",
            server_key,
            x509.SubjectAlternativeName([x509.DNSName("localhost"), x509.DNSName("docs.test")]),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
        )
        self.server_context = load_server_context(self.server_certificate + encode_private_key(server_key))


@contextmanager
def serve_https(authority, payload):
    """Run a loopback HTTPS server that responds to every request with the JSON `payload` and a cookie.

    The server has the attributes `url`, and `received`, which lists each request's headers.
    """

    class RequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            server.received.append(self.headers)
            body = json.dumps(payload).encode()
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.send_header("set-cookie", "visited=1")
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        server.socket = authority.server_context.wrap_socket(server.socket, server_side=True)
        server.url, server.received = f"https://localhost:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def clear_network_variables(monkeypatch):
    """Remove the proxy and CA certificate variables from the environment."""
    for name in ("https_proxy", "http_proxy", "all_proxy", "no_proxy", "ssl_cert_file", "ssl_cert_dir"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
