"""Who may look, and which requests may act."""

import inspect
import re
import secrets
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

from outbox.errors import ConfigurationError

Answer = bool | str | Response | None
Authorizer = Callable[[Request], Answer | Awaitable[Answer]]
"""True or the operator's name admits. False or None refuses. A response, such as a redirect, is sent."""

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
CSRF_COOKIE = "sagabox_csrf"

_ANONYMOUS = "the dashboard"
_TOKEN = re.compile(r"[A-Za-z0-9_.~+/=-]{16,256}")


async def admit(authorize: Authorizer, request: Request) -> str | Response:
    """The operator's name, or the refusal."""
    answer: object = await run_in_threadpool(authorize, request)
    if inspect.isawaitable(answer):
        answer = await answer
    if isinstance(answer, Response) or (isinstance(answer, str) and answer):
        return answer
    if answer is True:
        return _ANONYMOUS
    if not answer:
        return PlainTextResponse("You may not use this dashboard.\n", 403)
    # Never taken as a yes: an anonymous user's object is truthy too.
    raise ConfigurationError(
        f"authorize= must return a bool, the operator's name or a Response; got {type(answer).__name__}."
    )


def csrf_token(request: Request) -> str:
    known = request.cookies.get(CSRF_COOKIE, "")
    return known if _TOKEN.fullmatch(known) else secrets.token_urlsafe(24)


def is_from_our_page(request: Request, form: FormData) -> bool:
    """The cookie alone is not enough: another port or subdomain of the same site can overwrite it."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:
        if site != "same-origin":
            return False
    elif origin is not None and origin.partition("://")[2] != request.headers.get("host"):
        return False
    return _same(str(form.get("csrf", "")), csrf_token(request))


class TokenAccess:
    """The authoriser of `relay dashboard`. The link's token moves into a cookie on the first visit."""

    def __init__(self, token: str | None, *, port: int, hosts: set[str] | None) -> None:
        self.token = secrets.token_urlsafe(24) if token is None else token.strip()
        if not _TOKEN.fullmatch(self.token):
            raise ConfigurationError(
                "The dashboard's token must be 16 to 256 letters, digits or characters of '_.~+/=-'. "
                "Make one with `openssl rand -hex 24`, or give none."
            )
        self._cookie = f"sagabox_token_{port}"  # cookies ignore ports
        self._hosts = hosts

    def __call__(self, request: Request) -> Answer:
        if self._hosts is not None and _host_of(request) not in self._hosts:
            # A site that points its own name at 127.0.0.1 would otherwise share our origin.
            return PlainTextResponse("Open the dashboard as 127.0.0.1 or localhost.\n", 400)
        in_link = request.query_params.get("token")
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        kept = bearer if scheme.lower() == "bearer" else request.cookies.get(self._cookie, "")
        if not _same(kept if in_link is None else in_link, self.token):
            return PlainTextResponse(
                "Open the link that `relay dashboard` printed when it started. It holds the token.\n",
                401,
                {"WWW-Authenticate": "Bearer"},
            )
        if in_link is None:
            return True
        rest = request.url.remove_query_params("token")
        path = "/" + rest.path.lstrip("/\\")
        response = RedirectResponse(f"{path}?{rest.query}" if rest.query else path, 303)
        response.set_cookie(self._cookie, self.token, httponly=True, secure=rest.scheme == "https")
        return response


def _host_of(request: Request) -> str | None:
    try:
        return urlsplit("//" + request.headers.get("host", "")).hostname
    except ValueError:
        return None


def _same(given: str, expected: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), expected.encode())
