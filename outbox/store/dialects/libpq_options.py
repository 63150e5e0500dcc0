"""The `connect_args` of PostgreSQL's drivers, as libpq's keywords."""

import re
import ssl
from collections.abc import Mapping
from typing import Any

from outbox.store.dialects.base import NotPortable

_TUNING = {
    *("prepare_threshold", "cursor_factory", "connection_factory", "row_factory", "context", "autocommit"),
    *("statement_cache_size", "max_cached_statement_lifetime", "max_cacheable_statement_size"),
    *("prepared_statement_cache_size", "prepared_statement_name_func"),
    *("timeout", "command_timeout", "connection_class", "record_class", "loop"),
}
_SHARED_WITH_ASYNCPG = {
    *("host", "port", "user", "password", "dbname", "passfile", "service"),
    *("target_session_attrs", "krbsrvname", "gsslib"),
}


def translate(options: Mapping[str, Any], driver: str) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for given, value in options.items():
        name = "dbname" if given == "database" else given
        if name in _TUNING or value is None:
            continue
        if name == "ssl" and driver == "asyncpg":
            keywords |= _tls(value)
        elif name == "server_settings":
            keywords |= _settings(dict(value))
        elif isinstance(value, str | int) and (driver.startswith("psycopg") or name in _SHARED_WITH_ASYNCPG):
            keywords[name] = value
        else:
            raise NotPortable(f"{given!r} cannot be passed on. If libpq has it, give it as plain text.")
    return keywords


def _tls(value: object) -> dict[str, str]:
    if isinstance(value, str):
        return {"sslmode": value.replace("_", "-")}
    if value is False:
        return {"sslmode": "disable"}
    if value is True:  # the authorities that Python trusts: psycopg's own OpenSSL may look elsewhere
        return {"sslmode": "verify-full", "sslrootcert": ssl.get_default_verify_paths().cafile or "system"}
    if isinstance(value, ssl.SSLContext) and value.verify_mode == ssl.CERT_NONE:
        return {"sslmode": "require"}
    raise NotPortable(
        "psycopg cannot use an SSLContext. Set `ssl` to 'verify-full', and name the authority's file "
        "in the environment variable PGSSLROOTCERT."
    )


def _settings(settings: dict[str, str]) -> dict[str, str]:
    # Poolers take a name, but may refuse `options`.
    keywords = {name: settings.pop(name) for name in settings.keys() & {"application_name"}}
    if settings:
        pairs = (re.sub(r"([\s\\])", r"\\\1", f"{name}={value}") for name, value in settings.items())
        keywords["options"] = " ".join(f"-c {pair}" for pair in pairs)
    return keywords
