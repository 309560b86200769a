"""A Celery client and worker.

Usage: celery_peer.py URL MODE, where MODE is one of:

- `send`: sends the tasks of `send_tasks`, and prints what their results were.
- `work`: runs a worker on the queue `python`. Its task forwards its arguments to the queue `celery`.
"""

import json
import sys
import warnings
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from celery import Celery  # type: ignore[import-untyped]

# Celery warns if it runs as root, as it does in a container.
warnings.simplefilter("ignore")
url, mode = sys.argv[1:]
app = Celery("peer", broker=url, backend="rpc://")
app.conf.update(
    broker_transport_options={"confirm_publish": True},
    timezone="Asia/Kolkata",
    worker_enable_remote_control=False,
)


def send_tasks() -> None:
    def send_add(*args: int, **options: object) -> object:
        return app.send_task("tasks.add", args, **options)

    # The second is a duplicate of the first, and the third is a retry.
    send_add(-1, task_id="same", ignore_result=True)
    send_add(-2, task_id="same", ignore_result=True)
    send_add(-3, task_id="same", ignore_result=True, retries=1)
    past = datetime.now(UTC) - timedelta(seconds=5)
    results: list[Any] = [
        send_add(1, 2),
        send_add(3, kwargs={"y": 4}, expires=600),
        send_add(5, 6, compression="gzip", eta=past),
        send_add(7, 8, countdown=0.5),
        app.send_task(
            "tasks.describe",
            [UUID(int=7), Decimal("1.10"), datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC), b"\xff\x00"],
        ),
        send_add(2**62, 2**62),
    ]
    add = app.signature("tasks.add", (0, 0))
    (add.clone() | app.signature("tasks.add", (1,))).apply_async()
    send_add(0, 0, link=add.clone())
    send_add(0, 0, link_error=add.clone())
    send_add(0, 0, serializer="pickle")
    send_add(0, 0, 0)
    app.send_task("tasks.unknown")
    values = [result.get(timeout=60, propagate=False) for result in results]
    print(json.dumps(values, default=repr))


def forward(task: Any, x: int, y: int = 100) -> None:  # noqa: ANN401
    eta = task.request.eta
    is_early = eta is not None and datetime.now(UTC) < datetime.fromisoformat(eta)
    app.send_task("tasks.report", [task.request.id, x + y, is_early], ignore_result=True)


if mode == "send":
    send_tasks()
else:
    app.task(name="tasks.forward", bind=True, ignore_result=True)(forward)
    options = "--queues=python --pool=solo --without-gossip --without-mingle --without-heartbeat"
    app.worker_main(["--quiet", "worker", *options.split()])
