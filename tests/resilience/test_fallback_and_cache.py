import asyncio
import time

import pytest
from sqlalchemy.orm import Session

from outbox.errors import ConfigurationError
from outbox.outcomes import Reject, RetryLater
from outbox.resilience import Breaker, Cache, Fallback, Policy, TimedOut, Timeout, counts, deadline, listen
from tests.resilience.support import Flaky


def test_a_fallback_answers_with_a_log_line_and_a_count(style, caplog):
    before = counts().get(("fallback", "rates"), 0)
    function = Fallback([], name="rates")(style.function(Flaky(1, OSError("password=hunter2"))))
    assert [style.call(function), style.call(function)] == [[], "ok"]
    assert counts()["fallback", "rates"] == before + 1
    assert "rates failed with OSError" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_callable_fallback_gets_the_arguments_and_the_error(style):
    dependency = Flaky()
    fallback = Fallback(style.function(lambda sku, *, unit, error: (sku, unit, error)))
    assert style.call(fallback(style.function(dependency)), "a", unit="kg") == ("a", "kg", dependency.error)


@pytest.mark.parametrize(
    ("on", "error"),
    [(Exception, Reject("no")), (Exception, RetryLater(1)), (OSError, KeyError())],
)
def test_what_a_fallback_does_not_cover_passes(style, on, error):
    with pytest.raises(type(error)):
        style.call(Fallback(0, on=on)(style.function(Flaky(error=error))))


def test_a_fallback_covers_an_open_breaker(style):
    dependency = Flaky()
    policy = Policy(Fallback(0, on=ConnectionError), Breaker(failures=1, reset_after=100))
    function = policy(style.function(dependency))
    assert [style.call(function), style.call(function), dependency.calls] == [0, 0, 1]


def test_a_broken_listener_breaks_no_call(caplog):
    stop = listen(Flaky())
    try:
        assert Fallback(0)(Flaky())() == 0
    finally:
        stop()
    assert "listener failed" in caplog.text


def test_a_hundred_concurrent_misses_make_one_call(style):
    dependency = Flaky(0)
    assert style.together(Cache()(style.function(dependency, pause=0.1)), ["eur"] * 100) == ["ok"] * 100
    assert dependency.calls == 1


@pytest.mark.anyio
async def test_a_failure_is_shared_but_not_remembered():
    dependency = Flaky(1)

    @Cache()
    async def read():
        await asyncio.sleep(0.01)
        return dependency()

    assert await asyncio.gather(read(), read(), return_exceptions=True) == [dependency.error] * 2
    assert (await read(), dependency.calls) == ("ok", 2)


def test_results_are_bounded_and_kept_apart_by_function_and_type():
    cache, calls = Cache(size=3), []
    text, size = cache(lambda x: calls.append(x) or repr(x)), cache(lambda x: None)
    assert [text(1), text(True), size(1), text(1)] == ["1", "True", None, "1"]
    assert len(calls) == 2
    text(2), text(3), text(4), text(1)
    assert len(calls) == 6


def test_an_expired_result_stands_in_for_a_failure_only_while_it_is_not_too_stale(style, events):
    for stale, expected in [(100, "old"), (0, OSError)]:
        answers = [Flaky(error=OSError()), lambda: "old"]
        function = Cache(0.01, stale=stale)(style.function(lambda _, answers=answers: answers.pop()()))
        assert style.call(function, 1) == "old"
        time.sleep(0.02)
        [result] = style.together(function, [1])
        assert expected in (result, type(result))
    assert events == ["cache_stale"]


def test_a_reject_ends_the_stale_result():
    answers = [Flaky(error=OSError()), Flaky(error=Reject("closed")), lambda: "open"]
    account = Cache(0.01)(lambda: answers.pop()())
    assert account() == "open"
    time.sleep(0.02)
    for error in (Reject, OSError):
        with pytest.raises(error):
            account()


@pytest.mark.anyio
@pytest.mark.parametrize("mishap", ["cancelled", "hung", "hurried"])
async def test_the_first_callers_mishap_is_not_the_others(mishap):
    pauses = [0, 100]

    @Cache(wait=0.05 if mishap == "hung" else 100)
    @Timeout(100)
    async def read():
        await asyncio.sleep(pauses.pop())
        return "ok"

    with deadline(0.3 if mishap == "hurried" else None):
        first = asyncio.create_task(read())
    others = asyncio.gather(read(), read())
    await asyncio.sleep(0)
    if mishap == "cancelled":
        first.cancel()
    assert await others == ["ok", "ok"]
    first.cancel()
    await asyncio.gather(first, return_exceptions=True)


@pytest.mark.anyio
async def test_clear_disowns_a_call_in_flight_and_waiters_heed_their_deadline():
    cache, release, prices = Cache(), asyncio.Event(), [2, 1]

    @cache
    async def price():
        found = prices.pop()
        await release.wait()
        return found

    early = asyncio.create_task(price())
    await asyncio.sleep(0)
    with deadline(0.01), pytest.raises(TimedOut):
        await price()
    cache.clear()
    release.set()
    assert [await early, await price()] == [1, 2]


@pytest.mark.parametrize("argument", [Session(), ["a"]])
def test_arguments_that_make_no_key_ask_for_one(argument):
    dependency = Flaky(0)
    with pytest.raises(ConfigurationError, match="key="):
        Policy(Fallback(0), Cache())(dependency)(argument, "sku")
    keyed = Cache(key=lambda _, sku: sku)(dependency)
    assert [keyed(argument, "sku"), keyed(Session(), "sku"), dependency.calls] == ["ok", "ok", 1]
