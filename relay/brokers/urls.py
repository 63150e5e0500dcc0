"""Broker URLs and the options in them. No error quotes a URL, since it may hold a password."""

import re
import ssl
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from urllib.parse import unquote, urlsplit

from outbox.durations import Duration, seconds
from outbox.errors import ConfigurationError

TLS_FILES = ("cafile", "certfile", "keyfile")

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]{0,30})://", re.IGNORECASE | re.ASCII)
_HOST = re.compile(r"(?:\[[0-9A-Fa-f:.]+\]|[\w.-]+)(?::([0-9]{1,5}))?")
_ESCAPE = "Percent-encode any of / ? # @ [ ] in a password or option, as urllib.parse.quote does."
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def scheme_of(url: object) -> str:
    found = _SCHEME.match(url) if isinstance(url, str) else None
    if not found:
        raise ConfigurationError(
            "A broker URL is text that starts with a scheme, such as 'redis://localhost:6379' or "
            "'amqp://user:password@host'."
        )
    return found[1].lower()


class Options:
    """The options of a URL. Each reader takes the keyword argument's value, which the URL overrides."""

    def __init__(self, query: str) -> None:
        self._known: list[str] = []
        self._given: dict[str, str] = {}
        for pair in filter(None, query.split("&")):
            # Not parse_qsl, which turns the "+" of a base64 secret into a space.
            name, _, value = map(unquote, pair.partition("="))
            family, dot, member = name.partition(".")
            name = family.lower() + dot + member
            if name in self._given:
                raise ConfigurationError(f"The broker URL gives the option {name!r:.40} twice. Keep one.")
            self._given[name] = value

    def text(self, name: str, default: str = "") -> str:
        self._known.append(name)
        return self._given.pop(name, default)

    def flag(self, name: str, default: bool) -> bool:
        value = self.text(name, str(default)).strip().lower()
        if value not in _FLAGS:
            raise ConfigurationError(f"The broker option {name} must be true or false; got {value!r:.40}.")
        return _FLAGS[value]

    def count(self, name: str, default: int, *, most: int = 2**31 - 1) -> int:
        value = self.text(name, str(default)).strip()
        if not (re.fullmatch("[0-9]{1,10}", value) and 0 < int(value) <= most):
            raise ConfigurationError(
                f"The broker option {name} must be a whole number from 1 to {most:,}; got {value!r:.40}."
            )
        return int(value)

    def duration(self, name: str, default: Duration) -> float:
        self._known.append(name)
        return seconds(self._given.pop(name, default), f"The broker option {name}")

    def mapping(self, family: str, default: Mapping[str, str] | None) -> dict[str, str]:
        """The options written `family.key=value`."""
        self._known.append(f"{family}.NAME")
        names = [name for name in self._given if name.startswith(f"{family}.")]
        return {**(default or {}), **{name.partition(".")[2]: self._given.pop(name) for name in names}}

    def among(self, names: Collection[str]) -> dict[str, str]:
        self._known += names
        return {name: self._given.pop(name) for name in names if name in self._given}

    def dotted(self) -> dict[str, str]:
        return self.among([name for name in self._given if "." in name])

    def refuse_unknown(self) -> None:
        for name in self._given:
            close = get_close_matches(name, self._known, n=1)
            remedy = f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(self._known)}."
            raise ConfigurationError(f"The broker URL has the unknown option {name!r:.40}. {remedy}")


class BrokerUrl:
    """`scheme://user:password@host:port,host:port/path?options`, checked."""

    def __init__(
        self, url: str, schemes: Collection[str], *, several_hosts: bool = False, any_path: bool = False
    ) -> None:
        self.scheme = scheme_of(url)
        if self.scheme not in schemes:
            raise ConfigurationError(
                f"This adapter takes {':// or '.join(schemes)}://, not {self.scheme}://."
            )
        try:
            parts = urlsplit(url.strip())
        except ValueError:
            parts = None  # raised outside the handler, because the ValueError quotes the URL
        # An "@" after the host is usually the end of a password that holds "/" or "?".
        stray_at = parts and (("@" in parts.path and not any_path) or re.search("(^|&)[^=&]*@", parts.query))
        if parts is None or stray_at or "#" in url:
            raise ConfigurationError(f"The {self.scheme}:// URL cannot be read. {_ESCAPE}")
        credentials, _, hosts = parts.netloc.rpartition("@")
        self.user, _, self.password = map(unquote, credentials.partition(":"))
        self.hosts = [host.strip() for host in hosts.split(",")] if hosts else []
        for host in self.hosts:
            found = _HOST.fullmatch(host)
            if not found or not 0 < int(found[1] or 1) < 65536:
                raise ConfigurationError(
                    f"The {self.scheme}:// URL has no valid host and port, such as localhost:1234. {_ESCAPE}"
                )
        if len(self.hosts) > 1 and not several_hosts:
            raise ConfigurationError(
                f"A {self.scheme}:// URL takes one host. Name one that reaches all nodes."
            )
        self.path = parts.path
        self.options = Options(parts.query)
        self.without_options = f"{self.scheme}://{parts.netloc}{parts.path}"

    def require_host(self) -> None:
        if not self.hosts:
            raise ConfigurationError(f"The URL names no host. Write it as {self.scheme}://localhost.")

    def refuse_path(self) -> None:
        if self.path.strip("/"):
            raise ConfigurationError(
                f"A {self.scheme}:// URL takes no path. Choose names with ?prefix=NAME or ?stream.WORD=NAME."
            )

    def tls_files(self, tls_scheme: str, *, secure: bool) -> dict[str, str]:
        files = self.options.among(TLS_FILES)
        if files and not secure:
            raise ConfigurationError(
                f"The option {next(iter(files))} needs TLS, which {self.scheme}:// does not use. "
                f"Write {tls_scheme}://."
            )
        return files


def tls_context(files: Mapping[str, str]) -> ssl.SSLContext:
    """A context that verifies the server's certificate and name."""
    try:
        context = ssl.create_default_context(cafile=files.get("cafile"))
        if "certfile" in files or "keyfile" in files:
            context.load_cert_chain(files.get("certfile", ""), files.get("keyfile"))
    except OSError as error:
        raise ConfigurationError(f"The TLS files {dict(files)} must be readable PEM files: {error}") from None
    return context
