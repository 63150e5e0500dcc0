"""The ASGI application. Every request passes the authoriser, and every POST the guards, here."""

from collections.abc import Callable
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from outbox.database import DatabaseLike
from outbox.errors import ConfigurationError, SagaboxError, SchemaError
from relay.app import Relay
from relay.dashboard import access, actions, pages
from relay.dashboard.access import Authorizer
from relay.dashboard.visit import Site, Visit
from relay.operations import Operations, Unavailable

Source = Operations | Relay | DatabaseLike
View = Callable[[Visit], Response]

_LARGEST_FORM = 256_000
_PAGES: dict[str, View] = {
    "/": pages.overview,
    "/lane": pages.lane,
    "/relays": pages.relays,
    "/dead": pages.dead_letters,
    "/dead/letter": pages.dead_letter,
    "/dead/confirm": actions.confirm_dead,
    "/search": pages.search,
    "/sagas": pages.sagas,
    "/sagas/instance": pages.saga,
    "/sagas/confirm": actions.confirm_saga,
}
_ACTIONS: dict[str, View] = {
    "/lane/pause": actions.pause,
    "/lane/resume": actions.resume,
    "/dead/redrive": actions.redrive,
    "/dead/discard": actions.discard,
    "/sagas/retry": actions.retry,
    "/sagas/skip": actions.skip,
    "/sagas/cancel": actions.cancel,
}


class Dashboard:
    """Mount it under any prefix: `api.mount("/ops", Dashboard(app, authorize=is_staff))`."""

    def __init__(self, source: Source, *, authorize: Authorizer, read_only: bool = False) -> None:
        if not callable(authorize):
            raise ConfigurationError(
                "The dashboard shows payloads and can discard messages, so authorize= must be a function "
                "that takes the request and returns whether to let it in."
            )
        self._authorize = authorize
        self._site = Site(source if isinstance(source, Operations) else Operations(source), read_only)
        self._router = Router(
            [
                *(self._route(path, view, "GET") for path, view in _PAGES.items()),
                *(self._route(path, view, "POST") for path, view in _ACTIONS.items()),
                Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
                self._route("/{path:path}", pages.missing, "GET"),
            ]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._router(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(access.HEADERS)
            await send(message)

        operator = await access.admit(self._authorize, Request(scope))
        if isinstance(operator, Response):
            return await operator(scope, receive, send_guarded)
        try:
            await self._router({**scope, "sagabox.operator": operator}, receive, send_guarded)
        except HTTPException as error:
            await PlainTextResponse(error.detail, error.status_code)(scope, receive, send_guarded)

    def _route(self, path: str, view: View, method: str) -> Route:
        async def endpoint(request: Request) -> Response:
            visit = Visit(self._site, request, request.scope["sagabox.operator"])
            if method == "POST" and (refusal := await self._refusal(visit)):
                return refusal
            return await run_in_threadpool(_answer, view, visit)

        return Route(path, endpoint, methods=[method])

    async def _refusal(self, visit: Visit) -> Response | None:
        if self._site.read_only:
            return visit.error(403, "This dashboard is read-only", "Act from the command line instead.")
        length = visit.request.headers.get("content-length", "0")
        if not length.isdecimal() or int(length[:20]) > _LARGEST_FORM:
            return visit.error(413, "That form is too large", f"The limit is {_LARGEST_FORM:,} bytes.")
        visit.form = await visit.request.form(max_files=0, max_fields=10, max_part_size=_LARGEST_FORM)
        if not access.is_from_our_page(visit.request, visit.form):
            return visit.error(
                403, "Nothing was done", "The request did not come from this page. Reload it and try again."
            )
        return None


def _answer(view: View, visit: Visit) -> Response:
    try:
        return view(visit)
    except (Unavailable, SchemaError) as error:
        return visit.error(503, "The database cannot be read", str(error))
    except SagaboxError as error:
        if isinstance(error, LookupError):
            return visit.error(404, "Not found", str(error))
        return visit.error(400, "That cannot be done", str(error))
