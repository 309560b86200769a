"""Publishes an event to the queue `q` with each binary binding of the CloudEvents SDK.

Usage: cloud_events_peer.py URL
"""

import sys

import pika
from cloudevents.core.bindings import amqp, rabbitmq
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent


def create_event(event_id: str) -> CloudEvent:
    attributes = {
        "id": event_id,
        "type": "com.example.created",
        "source": "/shop",
        "datacontenttype": "application/json",
    }
    return CloudEvent(attributes=attributes, data={"id": 7})


amqp_message = amqp.to_binary(create_event("amqp"), JSONFormat())
rabbitmq_message = rabbitmq.to_binary(create_event("rabbitmq"), JSONFormat())
with pika.BlockingConnection(pika.URLParameters(sys.argv[1])) as connection:
    channel = connection.channel()
    channel.confirm_delivery()
    for headers, body in [
        (amqp_message.application_properties, amqp_message.application_data),
        (rabbitmq_message.headers, rabbitmq_message.body),
    ]:
        properties = pika.BasicProperties(content_type="application/json", headers=headers)
        channel.basic_publish("", "q", body, properties)
