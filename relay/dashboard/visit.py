"""One request, as a view sees it: its parameters, its links, and the ways to answer it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar
from urllib.parse import quote, unquote, urlencode

import jinja2
import sqlalchemy as sa
from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from outbox.errors import UsageError
from relay import words
from relay.dashboard import access, charts, text
from relay.dashboard.jobs import Jobs
from relay.operations import Operations, Status

P = ParamSpec("P")
T = TypeVar("T")

_NOTICE_COOKIE = "sagabox_notice"

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("relay.dashboard"),
    autoescape=True,
    finalize=text.visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_FILTERS = (
    text.number,
    text.rate,
    words.counted,
    words.span,
    text.relative,
    text.clock,
    text.payload,
    text.plain,
)
_templates.filters.update({function.__name__: function for function in _FILTERS})
_templates.globals["tone"] = text.tone


@dataclass
class Site:
    operations: Operations
    read_only: bool
    jobs: Jobs = field(default_factory=Jobs)
    trends: charts.Trends = field(default_factory=charts.Trends)


class Visit:
    def __init__(self, site: Site, request: Request, operator: str) -> None:
        self.site, self.request, self.operator = site, request, operator
        self.operations = site.operations
        self.query = request.query_params
        self.form = FormData()
        self._root = quote(request.scope.get("root_path", "").rstrip("/"))

    def required(self, name: str) -> str:
        if name not in self.query:
            raise UsageError(f"The address lacks {name}=. Follow a link from the overview.")
        return self.query[name]

    def integer(self, name: str) -> int:
        value = self.required(name)
        if not (value.isdecimal() and len(value) < 20):
            raise UsageError(f"{name}= must be a whole number; got {value!r:.60}.")
        return int(value)

    def given(self, *names: str) -> dict[str, Any]:
        """The fields of a filter form that were filled in."""
        return {name: self.query[name] for name in names if self.query.get(name)}

    def status(self) -> Status:
        status = self.operations.status()
        self.site.trends.record(status)
        return status

    def run(
        self, operation: Callable[Concatenate[sa.Connection, P], T], /, *args: P.args, **kw: P.kwargs
    ) -> T:
        """One of `saga.operations`. A POST runs it in a transaction."""
        database = self.operations.access
        if self.request.method == "POST":
            return database.transact(lambda connection: operation(connection, *args, **kw))
        with database.snapshot() as connection:
            return operation(connection, *args, **kw)

    def url(self, path: str, /, **query: object) -> str:
        """Names go in the query, where no proxy or browser tidies their slashes, dots or line ends."""
        pairs = urlencode({name: value for name, value in query.items() if value is not None})
        return f"{self._root}{path}{'?' * bool(pairs)}{pairs}"

    def page(self, template: str, /, *, code: int = 200, **values: Any) -> Response:
        csrf = access.csrf_token(self.request)
        refreshing = "x-refresh" in self.request.headers
        notice = "" if refreshing else unquote(self.request.cookies.get(_NOTICE_COOKIE, ""))
        html = _templates.get_template(f"{template}.html").render(
            url=self.url,
            csrf=csrf,
            notice=notice,
            can_act=not self.site.read_only,
            jobs=self.site.jobs.recent(),
            **values,
        )
        response = HTMLResponse(html, code)
        self._set_cookie(response, access.CSRF_COOKIE, csrf)
        if notice:
            self._set_cookie(response, _NOTICE_COOKIE, "", max_age=0)
        return response

    def error(self, code: int, title: str, detail: str) -> Response:
        # An outage ends, and the page that was asked for then comes back by itself.
        live = code == 503 and self.request.method == "GET"
        return self.page("error", code=code, title=title, detail=detail, live=live)

    def done(self, notice: str, location: str) -> Response:
        """The notice travels in a cookie, so that no link can put words on the page."""
        response = RedirectResponse(location, 303)
        self._set_cookie(response, _NOTICE_COOKIE, quote(notice[:300], safe=""), max_age=30)
        return response

    def _set_cookie(self, response: Response, name: str, value: str, max_age: int | None = None) -> None:
        secure = self.request.scope["scheme"] == "https"
        response.set_cookie(name, value, max_age, path=self._root or "/", httponly=True, secure=secure)
