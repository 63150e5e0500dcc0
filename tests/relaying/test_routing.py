import pytest

from outbox import ConfigurationError, Reject
from relay import Operations, Relay
from tests.relaying.test_outages import Flaky
from tests.support.relays import Recorder, in_background, recorded, send
from tests.support.servers import wait_until


def test_each_topic_goes_to_its_broker_and_one_down_delays_only_its_own(url, engine):
    main, audit, local = Recorder(), Flaky(lambda messages: True), []
    app = Relay(url, broker=main, routes={"audit.*": audit, "mail.#": None})
    app.handler("mail.welcome", group="mail")(lambda message: local.append(message.payload))
    for topic in ("audit.seen", "order.placed", "mail.welcome"):
        send(engine, *range(50), topic=topic, key="a")
    with in_background(app):
        wait_until(lambda: main.payloads() == local == list(range(50)))
        audit.fails = lambda messages: False
        wait_until(lambda: audit.payloads() == list(range(50)))
    assert len(recorded(engine, "sent")) == 150


def test_a_relay_that_disagrees_with_the_record_refuses_to_start(url, engine):
    Relay(url, broker=Recorder()).run(until_idle=True)
    send(engine, 1)
    with pytest.raises(ConfigurationError, match=r"goes to recorder, but .* to database.*--reroute"):
        Relay(url).run(until_idle=True)
    with in_background(Relay(url, broker=Recorder())):
        wait_until(lambda: recorded(engine, "sent"))
        with pytest.raises(ConfigurationError, match="still running"):
            Relay(url).run(until_idle=True, reroute=True)


def test_rerouting_keeps_what_waited_for_the_old_broker_in_order(url, engine):
    send(engine, 1, 2, topic="audit.seen", key="a")
    Relay(url, broker=Recorder(), routes={"audit.*": Recorder(lambda m: Reject("no"))}).run(until_idle=True)
    send(engine, 3, topic="audit.seen", key="a")
    app = Relay(url, broker=(broker := Recorder()))
    app.run(until_idle=True, reroute=True)
    assert broker.payloads() == []
    Operations(url).redrive(all=True)
    app.run(until_idle=True)
    assert broker.payloads() == [1, 2, 3]


def test_a_route_that_can_never_match_is_refused():
    with pytest.raises(ConfigurationError, match="never used"):
        Relay("sqlite:///app.db", routes={"audit.#": Recorder(), "audit.login": Recorder()})


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_handler_behind_a_broker_that_only_publishes_is_refused(url):
    app = Relay(url, broker=Recorder())
    app.handler("order.placed", group="orders")(lambda message: None)
    with pytest.raises(ConfigurationError, match="only publishes"):
        app.run(until_idle=True)
