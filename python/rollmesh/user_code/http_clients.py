"""Prepares an agent's process for HTTP clients that talk to loopback."""

import os
import ssl
import threading
from collections.abc import Callable
from typing import Any

_LOOPBACK = "127.0.0.1"
_READERS_OF_CERTIFICATES = ("_wrap_socket", "_wrap_bio", "get_ca_certs", "cert_store_stats")


def bypass_proxies() -> None:
    """Keeps HTTP clients from sending an episode's calls to a proxy that the environment names."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if listed != "*":
        hosts = f"{listed},{_LOOPBACK}" if listed else _LOOPBACK
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), hosts))


def defer_certificates() -> None:
    """Makes each TLS context read the bundle of trusted certificates only once it needs them.

    Parsing that bundle takes longer than all else that an episode does outside the model. An agent
    makes a client for each episode, and that client never uses TLS.
    """
    load, lock = ssl.SSLContext.load_verify_locations, threading.Lock()

    def defer(
        context: ssl.SSLContext, cafile: Any = None, capath: Any = None, cadata: Any = None
    ) -> None:
        path = str(cafile)  # any other file may be a temporary one
        is_bundle = path == os.environ.get("SSL_CERT_FILE") or path.endswith("certifi/cacert.pem")
        if is_bundle and not capath and not cadata:
            vars(context).setdefault("unread_files", []).append(cafile)
        else:
            load(context, cafile, capath, cadata)

    def after_loading(method: Callable[..., Any]) -> Callable[..., Any]:
        def run(context: ssl.SSLContext, *args: Any, **options: Any) -> Any:
            with lock:
                for path in vars(context).pop("unread_files", ()):
                    load(context, path)
            return method(context, *args, **options)

        return run

    setattr(ssl.SSLContext, "load_verify_locations", defer)  # noqa: B010 - mypy refuses `=`
    for name in _READERS_OF_CERTIFICATES:
        setattr(ssl.SSLContext, name, after_loading(getattr(ssl.SSLContext, name)))
