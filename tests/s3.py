"""An S3 server on loopback, which is moto's. It notes each request, and can be made to fail."""

import io
import logging
import os
import re
import threading
import urllib.request
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import fsspec

_DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class Request(NamedTuple):
    method: str
    path: str
    query: str
    key: str
    """The access key, by which a test can tell its clients apart."""


class Server:
    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._application = DomainDispatcherApplication(lambda _: create_backend_app("s3"))
        self.http = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.http.server_port}"
        self.log = []
        """Each request, with the bytes of its answer."""
        self.fault = lambda request: None
        """Returns "refuse", or "lose the answer" to carry the request out and report a failure.

        "stumble" is the latter with an error after which clients try again.
        """

    def environment(self, key="dummy"):
        """With these a client looks for no real keys, and reaches nothing but this server."""
        return {
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_ENDPOINT_URL": self.endpoint,
            "FSSPEC_S3_ENDPOINT_URL": self.endpoint,
            "no_proxy": "127.0.0.1",
        }

    def make_bucket(self, name):
        urllib.request.urlopen(
            urllib.request.Request(f"{self.endpoint}/{name}", method="PUT")
        ).close()

    def _answer(self, environ, start_response):
        key = re.search(r"Credential=([^/]*)|$", environ.get("HTTP_AUTHORIZATION", ""))[1]
        request = Request(
            environ["REQUEST_METHOD"], environ["PATH_INFO"], environ["QUERY_STRING"], key
        )
        environ["wsgi.input"] = io.BytesIO(
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        )
        if (fault := self.fault(request)) in ("lose the answer", "stumble"):
            list(self._application(environ, lambda *_: None))
        if fault == "stumble":
            start_response("500 Internal Server Error", [("Content-Type", "application/xml")])
            return [b"<Error><Code>InternalError</Code><Message>Try again</Message></Error>"]
        if fault:
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
        parts = [_DENIED] if fault else list(self._application(environ, start_response))
        self.log.append((request, sum(map(len, parts))))
        return parts


@contextmanager
def serving():
    """Runs a server, and points this process and its children at it."""
    server = Server()
    thread = threading.Thread(target=server.http.serve_forever, args=[0.05])
    thread.start()
    try:
        with (
            mock.patch.dict(os.environ, server.environment()),
            mock.patch.dict(fsspec.config.conf, s3={"endpoint_url": server.endpoint}),
        ):
            yield server
    finally:
        server.http.shutdown()
        thread.join()
