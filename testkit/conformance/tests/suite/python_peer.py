"""A service built on the Python package rabbitkit.

Takes a JSON object of settings as its argument, reads one JSON command per line from stdin, and
writes one JSON event per line to stdout.
"""

import asyncio
import json
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import rabbitkit as rk
from rabbitkit.core.message import RabbitMessage
from rabbitkit.locking import LockMiddleware, RedisLock
from rabbitkit.middleware.compression import CompressionMiddleware
from rabbitkit.middleware.signing import SigningConfig, SigningMiddleware
from rabbitkit.results import RedisResultBackend, ResultMiddleware

warnings.simplefilter("ignore")
settings: dict[str, Any] = json.loads(sys.argv[1])
# Reserves stdout for events: anything that the package prints goes to stderr.
event_stream = sys.stdout
sys.stdout = sys.stderr


def emit_event(event: object) -> None:
    event_stream.write(json.dumps(event) + "\n")
    event_stream.flush()


class RedisCliClient:
    """Implements, with redis-cli, the Redis client methods that the package calls."""

    def run_command(self, *arguments: object) -> str:
        script, port = settings["redis"]
        command = [script, "cli", "-p", str(port), *map(str, arguments)]
        return subprocess.check_output(command, text=True).strip()

    def set(self, key: str, value: str | bytes, ex: int, nx: bool = False) -> bool:
        flags = ["nx"] if nx else []
        text = value.decode() if isinstance(value, bytes) else value
        return self.run_command("set", key, text, "ex", ex, *flags) == "OK"

    def get(self, key: str) -> str | None:
        return self.run_command("get", key) or None

    def exists(self, key: str) -> bool:
        return self.run_command("exists", key) == "1"

    def delete(self, key: str) -> None:
        self.run_command("del", key)

    def eval(self, *arguments: object) -> int:
        return int(self.run_command("eval", *arguments))


def create_transforms() -> Iterator[CompressionMiddleware | SigningMiddleware]:
    if settings.get("compression"):
        yield CompressionMiddleware(rk.CompressionConfig(algorithm=settings["compression"]))
    if "key" in settings:
        yield SigningMiddleware(SigningConfig(secret_key=settings["key"]))


def create_config() -> rk.RabbitConfig:
    return rk.RabbitConfig(connection=rk.ConnectionConfig.from_url(settings["url"]))


def handle_message(message: RabbitMessage) -> bytes | None:
    text = message.body.decode()
    emit_event({"text": text, "retries": int(message.headers.get("x-rabbitkit-retry-count", 0))})
    if text == "fail":
        raise TimeoutError("injected failure")
    has_result = message.reply_to or settings.get("store_results")
    return json.dumps(f"python read {text}").encode() if has_result else None


def run_consumer() -> None:
    middlewares: list[Any] = list(create_transforms())
    if settings.get("lock"):
        middlewares.append(LockMiddleware(RedisLock(RedisCliClient()), timeout=60))
    if settings.get("store_results"):
        middlewares.append(ResultMiddleware(RedisResultBackend(RedisCliClient())))
    if "policy" in settings:
        config = rk.DeduplicationConfig(mark_policy=settings["policy"])
        middlewares.append(rk.DeduplicationMiddleware(RedisCliClient(), config))
    delays = tuple(settings.get("delays", ()))
    broker = rk.SyncBroker(create_config())
    broker.subscriber(
        rk.RabbitQueue("py", queue_type=rk.QueueType(settings["consume"])),
        middlewares=middlewares,
        retry=rk.RetryConfig(max_retries=len(delays), delays=delays) if delays else None,
        prefetch_count=1,
    )(handle_message)
    broker.start()
    emit_event("ready")
    broker.run()


async def send_rpc_request(routing_key: str, body: bytes) -> bytes:
    """Uses an `AsyncBroker`, because a `SyncBroker` that is not consuming never reads its reply."""
    broker = rk.AsyncBroker(create_config())
    await broker.start()
    reply = await broker.request(routing_key, body, timeout=30)
    await broker.stop()
    return reply.body


def execute_store_command(lock: RedisLock, command: dict[str, str]) -> object:
    match command:
        case {"acquire": key}:
            return lock.acquire(key, timeout=0)
        case {"release": key}:
            lock.release(key)
            return "released"
        case {"fetch": correlation_id}:
            return RedisResultBackend(RedisCliClient()).fetch(correlation_id)
    raise ValueError(f"unknown command {command}")


def execute_commands() -> None:
    broker = rk.SyncBroker(create_config(), middlewares=list(create_transforms()))
    broker.start()
    lock = RedisLock(RedisCliClient(), ttl=600)
    for line in sys.stdin:
        command = json.loads(line)
        if "to" not in command:
            emit_event(execute_store_command(lock, command))
            continue
        routing_key = command["to"]
        body = command["text"].encode()
        if command.get("call"):
            emit_event({"reply": json.loads(asyncio.run(send_rpc_request(routing_key, body)))})
        else:
            envelope = rk.MessageEnvelope(routing_key=routing_key, body=body, mandatory=True)
            assert broker.publish(envelope).ok


def run_and_exit(target: Callable[[], None]) -> None:
    """Exits the process when `target` ends, so a test never waits on a partly failed peer."""
    try:
        target()
    except BaseException:  # noqa: BLE001 - printed before the exit.
        sys.excepthook(*sys.exc_info())
    os._exit(0)


threading.Thread(target=run_and_exit, args=[execute_commands]).start()
if "consume" in settings:
    run_and_exit(run_consumer)
emit_event("ready")
