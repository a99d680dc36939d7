"""HTTP clients in an agent's process."""

import subprocess
import sys

CHECK = """
import _ssl, socket, ssl, certifi
from rollmesh.user_code.http_clients import defer_certificates

def count(context):
    return _ssl._SSLContext.cert_store_stats(context)["x509"]

expected = count(ssl.create_default_context(cafile=certifi.where()))
defer_certificates()
for connect in (
    lambda context: context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="a"),
    lambda context: context.wrap_socket(
        socket.socketpair()[0], server_hostname="a", do_handshake_on_connect=False
    ),
):
    context = ssl.create_default_context(cafile=certifi.where())
    assert count(context) == 0
    connect(context)
    assert count(context) == expected > 0
"""


def test_a_context_has_its_certificates_from_its_first_connection_on():
    result = subprocess.run([sys.executable, "-c", CHECK], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
