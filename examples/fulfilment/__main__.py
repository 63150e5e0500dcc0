"""Run one service, or all three in this process. Needs `fastapi` and `uvicorn`.

    python -m examples.fulfilment [orders|billing|warehouse] [--style choreographed] [--port 8000]
    curl localhost:8000/orders --json '{"id": "o1", "customer": "ann", "sku": "book"}'
    curl localhost:8000/orders/o1

For a database each, set ORDERS_DATABASE, BILLING_DATABASE and WAREHOUSE_DATABASE, and BROKER to join them.
"""

import argparse
import asyncio
import logging
from contextlib import AsyncExitStack, suppress

import uvicorn
from sqlalchemy.orm import Session

from examples.fulfilment import billing, choreographed, orchestrated, orders, warehouse
from examples.fulfilment.common import BROKER, database_of
from examples.fulfilment.web import create_api
from outbox import migrate
from relay import Relay

SERVICES = {"orders": orders, "billing": billing, "warehouse": warehouse}
STYLES = {"orchestrated": orchestrated, "choreographed": choreographed}


def set_up(name: str, relay: Relay) -> Relay:
    migrate(relay.database.engine)
    SERVICES[name].Base.metadata.create_all(relay.database.engine)
    if name != "orders":
        with Session(relay.database.engine) as session, session.begin():
            SERVICES[name].seed(session)
    return relay


async def serve(server: uvicorn.Server, others: list[Relay]) -> None:
    async with AsyncExitStack() as stack:
        for relay in others:
            await stack.enter_async_context(relay.running())
        await server.serve()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("service", nargs="?", choices=list(SERVICES))
    parser.add_argument("--style", choices=list(STYLES), default="orchestrated")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    if BROKER is None and len({database_of(name) for name in SERVICES}) > 1:
        parser.error("Services with a database each need a broker. Set BROKER to its URL.")
    logging.basicConfig(level=logging.INFO)

    style = STYLES[options.style]
    names = [options.service] if options.service else SERVICES
    relays = {name: set_up(name, getattr(style, name)) for name in names}
    if "orders" in relays:
        api = create_api(relays.pop("orders"), style.begin)
        server = uvicorn.Server(uvicorn.Config(api, host=options.host, port=options.port))
        with suppress(KeyboardInterrupt):
            asyncio.run(serve(server, list(relays.values())))
    else:
        relays[options.service].run()


if __name__ == "__main__":
    main()
