"""The HTTP exchanges between a team member and a coordinator, for recording and for replay."""

import json
import ssl
import threading
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from codexbudget import Budget, Installation, Refused, RunLimits
from codexbudget.team import Invitation, join
from gateway_requests import post_request

LAUNCH_HEADER = "x-codex-api-launch"


def write_certificate(path):
    """Write a new self-signed certificate and its key to `path`, and return the certificate as PEM."""
    key, now, pem = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC), serialization.Encoding.PEM
    name, validity = x509.Name.from_rfc4514_string("CN=sample"), (now - timedelta(1), now + timedelta(36_500))
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *validity)
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    key_text = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate + key_text)
    return certificate.decode()


def send_request(url, certificate, request):
    """Send a recorded `request` to the coordinator at `url`, and return its reply in the recorded form."""
    context = ssl.create_default_context(cadata=certificate)
    context.check_hostname = False
    headers = {"authorization": request["authorization"]}
    if request["launch"]:
        headers[LAUNCH_HEADER] = json.dumps(request["launch"]).encode().hex()
    with httpx.Client(verify=context, trust_env=False, timeout=60) as client:
        response = client.post(url + request["path"], json=request["body"], headers=headers)
    return {"status": response.status_code, "body": response.json()}


@contextmanager
def serve_exchanges(certificate_path, get_reply):
    """Answer over TLS on loopback with `get_reply(request)`. Yield the URL and the list of exchanges."""
    exchanges = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            launch = self.headers[LAUNCH_HEADER]
            request = {
                "path": self.path,
                "authorization": self.headers["authorization"],
                "launch": launch and json.loads(bytes.fromhex(launch)),
                "body": json.loads(self.rfile.read(int(self.headers["content-length"]))),
            }
            reply = get_reply(request)
            exchanges.append({"request": request, "reply": reply})
            body = json.dumps(reply["body"]).encode()
            self.send_response_only(reply["status"])
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}", exchanges
        finally:
            server.shutdown()


def run_member(state_directory, invitation_path, project, run_command):
    """Join, and make each request of the protocol. Return the values read from the replies."""
    with closing(Installation(state_directory)) as installation:
        join(installation, Invitation.read(invitation_path))
    options = {"cwd": project, "env": {"CODEX_API_HOME": str(state_directory)}}
    with closing(Budget.open(state_directory, history=False)) as budget:
        budget.check_ready()
        with budget.gateway(limits=RunLimits(tokens=5_000)) as gateway:
            status = post_request(gateway, stream=False).status_code
        accounts = budget.installation.accounts
        values = {
            "status": status,
            "settled": budget.usage().pool("Daily").settled,
            "phases": [record.phase for record in budget.report().recent],
            "run_count": len(accounts.runs()),
            "run_ceilings": dict(accounts.run().run.ceilings),
            "continued_member": accounts.continue_run().member,
        }
        accounts.runs(folder=str(project))
        try:
            budget.check_ready("unlisted-model")
        except Refused as error:
            values["refusal"] = str(error.code)
    run_command("codex-api team request --tokens 500 --reason tests", **options)
    requests = json.loads(run_command("codex-api team requests --json", **options))["requests"]
    return values | {"requested_amounts": [request["amount"] for request in requests]}
