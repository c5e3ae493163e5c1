"""Runs moto's S3 server on loopback, with one put at a time.

moto checks If-None-Match and writes in two steps. Real S3 does both atomically, which the stores rely on.
"""

import sys
import threading

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import run_simple

moto, turn = DomainDispatcherApplication(create_backend_app), threading.Lock()


def application(environ, start_response):
    if environ["REQUEST_METHOD"] != "PUT":
        return moto(environ, start_response)
    with turn:
        return moto(environ, start_response)


run_simple("127.0.0.1", int(sys.argv[1]), application, threaded=True)
