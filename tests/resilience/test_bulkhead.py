import asyncio
import threading

import pytest

from outbox.resilience import Bulkhead, BulkheadFull, Policy, TimedOut, deadline
from tests.support.servers import wait_until


def test_threads_and_event_loops_share_one_bound():
    bulkhead, inside, peaks = Bulkhead(3, wait=60), [], []

    @bulkhead
    def blocking():
        inside.append(1)
        peaks.append(len(inside))
        threading.Event().wait(0.002)
        inside.pop()

    @bulkhead
    async def awaiting():
        inside.append(1)
        peaks.append(len(inside))
        await asyncio.sleep(0.002)
        inside.pop()

    async def many():
        await asyncio.gather(*(awaiting() for _ in range(20)))

    threads = [threading.Thread(target=work) for work in [blocking] * 20 + [lambda: asyncio.run(many())] * 2]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(peaks), max(peaks), bulkhead.in_use) == (60, 3, 0)


def test_a_thread_that_timed_out_keeps_its_slot_until_it_ends(style, events):
    bulkhead, release = Bulkhead(1, wait=0.01), threading.Event()
    with pytest.raises(TimedOut):
        Policy(bulkhead, timeout=0.05)(release.wait)(30)
    other = bulkhead(style.function(lambda: "ok"))
    with pytest.raises(BulkheadFull):
        style.call(other)
    release.set()
    wait_until(lambda: bulkhead.in_use == 0)
    assert style.call(other) == "ok"
    assert events == ["timeout", "bulkhead_refused"]


@pytest.mark.anyio
async def test_waiters_go_in_order_and_cancelled_ones_lose_no_slot():
    bulkhead, release, order = Bulkhead(1, wait=60), asyncio.Event(), []

    @bulkhead
    async def work(number):
        await release.wait()
        order.append(number)

    async def first():
        await work(0)
        tasks[1].cancel()  # It has just been given the slot.

    tasks = [asyncio.create_task(call) for call in [first(), *map(work, range(1, 6))]]
    await asyncio.sleep(0)
    tasks[3].cancel()
    release.set()
    await asyncio.wait(tasks)
    assert (order, bulkhead.in_use) == ([0, 2, 4, 5], 0)


@pytest.mark.anyio
async def test_the_queue_and_the_deadline_bound_the_wait():
    release = asyncio.Event()
    work = Bulkhead(1, wait="1h", queue=1)(release.wait)
    holder = asyncio.create_task(work())
    await asyncio.sleep(0)
    with deadline(0.01), pytest.raises(BulkheadFull):
        await work()
    waiter = asyncio.create_task(work())
    await asyncio.sleep(0)
    with pytest.raises(BulkheadFull):
        await work()
    release.set()
    assert await asyncio.gather(holder, waiter) == [True, True]
