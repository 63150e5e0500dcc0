import asyncio
import functools
import inspect
import time
from concurrent.futures import ThreadPoolExecutor

import pytest


class Blocking:
    """Runs a test's guards around a `def`."""

    def function(self, body, pause=0):
        @functools.wraps(body)
        def function(*args, **kwargs):
            time.sleep(pause)
            return body(*args, **kwargs)

        return function

    def call(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def together(self, function, arguments):
        with ThreadPoolExecutor(len(arguments)) as pool:
            calls = [pool.submit(function, argument) for argument in arguments]
        return [call.exception() or call.result() for call in calls]


class Awaiting:
    """Runs the same guards around an `async def`."""

    def function(self, body, pause=0):
        @functools.wraps(body)
        async def function(*args, **kwargs):
            await asyncio.sleep(pause)
            result = body(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return function

    def call(self, function, *args, **kwargs):
        return asyncio.run(function(*args, **kwargs))

    def together(self, function, arguments):
        async def run():
            return await asyncio.gather(*map(function, arguments), return_exceptions=True)

        return asyncio.run(run())


@pytest.fixture(params=[Blocking, Awaiting], ids=["def", "async"])
def style(request):
    return request.param()


@pytest.fixture
def events():
    from outbox.resilience import listen

    seen = []
    stop = listen(lambda event, name: seen.append(event))
    yield seen
    stop()
