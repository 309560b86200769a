"""A pika client for the interoperability tests: `peer.py URL COMMAND`."""

import datetime
import decimal
import sys
from typing import Any, Self

import pika

PARAMETERS = pika.URLParameters(sys.argv[1])
assert isinstance(PARAMETERS.credentials, pika.PlainCredentials)

PROPERTIES: dict[str, Any] = {
    "content_type": "text/plain",
    "content_encoding": "identity",
    "delivery_mode": 2,
    "priority": 3,
    "correlation_id": "correlation",
    "reply_to": "replies",
    "expiration": "600000",
    "message_id": "id",
    "timestamp": 1700000000,
    "type": "kind",
    "user_id": PARAMETERS.credentials.username,
    "app_id": "app",
    "headers": {
        "array": [1, "two", [None]],
        "bool": True,
        "bytes": b"\x00\xff",
        "decimal": decimal.Decimal("3.14"),
        "int": -7,
        "long": 1 << 40,
        "string": "h\u00e9llo",
        "table": {"inner": {"k": "v"}},
        "time": datetime.datetime.fromtimestamp(1700000000, datetime.UTC),
        "void": None,
    },
}


class EncodedProperties(pika.BasicProperties):
    """Properties that bypass pika's encoder and decoder."""

    def __init__(self, encoded: bytes = b"") -> None:
        super().__init__()
        self.encoded = encoded

    def encode(self) -> list[bytes]:
        return [self.encoded]

    def decode(self, encoded: bytes, offset: int = 0) -> Self:
        self.encoded = encoded[offset:]
        return self


def send() -> None:
    channel.basic_publish("", "q", b"body", pika.BasicProperties(**PROPERTIES), mandatory=True)


def receive() -> None:
    _, properties, body = channel.basic_get("back", auto_ack=True)
    actual = {name: getattr(properties, name) for name in PROPERTIES}
    assert (actual, body) == (PROPERTIES, b"body"), (actual, body)


def send_encoded() -> None:
    """Publishes one message per input line: exchange, routing key, properties and body, in hex."""
    for line in sys.stdin:
        exchange, routing_key, encoded, body = map(bytes.fromhex, line.split(","))
        properties = EncodedProperties(encoded)
        # pika accepts names that are not UTF-8 as bytes, although it annotates them as str.
        channel.basic_publish(exchange, routing_key, body, properties, mandatory=True)  # type: ignore[arg-type]


def receive_encoded() -> None:
    pika.spec.props[pika.BasicProperties.INDEX] = EncodedProperties
    _, properties, _ = channel.basic_get("back", auto_ack=True)
    assert isinstance(properties, EncodedProperties), properties
    print(properties.encoded.hex())


with pika.BlockingConnection(PARAMETERS) as connection:
    channel = connection.channel()
    channel.confirm_delivery()
    globals()[sys.argv[2]]()
