"""MONAI Label's web application, with cross-origin requests rejected and user errors returned as status 422."""

from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from monailabel.app import app

from medseg_networks.errors import MedsegError, find_cause

LOOPBACK = ("127.0.0.1", "localhost")


@app.middleware("http")
async def check_request(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    """Label allows every origin, so any page that is open in the user's browser could read the studies."""
    server_origin = f"http://{request.headers.get('host')}"
    is_cross_origin = request.headers.get("origin", server_origin) != server_origin
    is_cross_origin |= request.headers.get("sec-fetch-site") == "cross-site"
    if is_cross_origin or request.url.hostname not in LOOPBACK:
        return JSONResponse({"detail": "this server answers only programs on its own machine"}, 403)
    try:
        return await call_next(request)
    except Exception as error:
        if cause := find_cause(error, MedsegError):
            return JSONResponse({"detail": str(cause)}, 422)
        raise
