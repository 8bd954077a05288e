"""`python -m baton_runtime files`: a read-only file server for a claim that the workers do not mount."""

import argparse
import hmac
import os

from aiohttp import web
from aiohttp.typedefs import Handler

from baton_runtime.claims import files_token
from baton_runtime.options import ConfigurationError

_PROBES = ("/health", "/ready")


def application(folder: str, secret: str) -> web.Application:
    """It lists no folder, and follows no link out of `folder`."""
    expected = f"Bearer {files_token(secret)}".encode()

    @web.middleware
    async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in _PROBES:
            return web.Response(text="ok\n")
        if not hmac.compare_digest(os.fsencode(request.headers.get("Authorization", "")), expected):
            raise web.HTTPUnauthorized
        return await handler(request)

    if not os.path.isdir(folder):
        raise ConfigurationError(f"there is no folder at {folder}")
    served = web.Application(middlewares=[authenticate])
    served.router.add_static("/files", folder)
    return served


def run(flags: argparse.Namespace, secret: str) -> int:
    """SIGTERM ends it at once: a worker tries a broken download again."""
    served = application(flags.folder, secret)
    web.run_app(served, host=flags.host, port=flags.port, handle_signals=False, access_log=None, print=None)
    return 0
