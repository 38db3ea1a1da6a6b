"""Answers to the readings on an application's own MQTT topics."""

import logging
import math
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from edgefl.transport.link import Connected, Link, Packet, Route
from edgefl_device.serving.live_rows import RowSaver
from edgefl_device.serving.live_topics import LiveOptions
from edgefl_device.serving.posted_rows import JobColumns, check_sent
from edgefl_device.serving.row_folder import RowFolder
from edgefl_device.serving.switching import Switch
from edgefl_models.data.lines import BadRow, shown
from edgefl_models.data.media import MAX_SENT_BYTES, MEDIA
from edgefl_models.errors import EdgeflError
from edgefl_models.serving.streams.payloads import OWN_ANSWER, PayloadReader
from edgefl_models.serving.streams.stream import Row, Stream
from edgefl_models.tasks.base import Task

log = logging.getLogger(__name__)

MAX_WAITING_BYTES = 24 * 10**6  # of messages that await the model, and of answers that await a link
MESSAGE_OVERHEAD_BYTES = 250
BATCH_MESSAGES = 128
IDLE_S, RETRY_S, FINISH_WITHIN_S = 0.25, 0.02, 5.0
LOG_EVERY_S = 60.0
NO_JOB = BadRow("no job", "the job has not arrived yet. Keep `edgefl device run` going.")
NO_RELEASE = BadRow("no release", "there is no release yet. Keep `edgefl device run` going.")
NO_PATHS = BadRow("path", "this model's rows name files, and a path in a message is never opened.")
TOO_FAST = BadRow("too fast", "messages come faster than they can be answered. Raise --stride.")
SHORT_RUN = "a gap in %s came before its window was full, so faults may be missed (%d so far)"
UNSENT = BadRow("answer not sent", "the broker is away, or takes answers too slowly.")

Message = tuple[str, bytes, float]  # its topic, its payload, and when it came


class _Backlog:
    """A queue of messages, bounded in bytes, between one writing thread and one reading thread."""

    def __init__(self) -> None:
        self.messages: deque[Message] = deque()
        self._added = self._taken = 0

    def add(self, message: Message) -> bool:
        if has_room := self._added - self._taken < MAX_WAITING_BYTES:
            self._added += _size(message)
            self.messages.append(message)
        return has_room

    def pop(self) -> Message:
        self._taken += _size(message := self.messages.popleft())
        return message


def _size(message: Message) -> int:
    return len(message[0]) + len(message[1]) + MESSAGE_OVERHEAD_BYTES


class LiveTopics:
    """The thread that reads the topics, publishes the answers and saves the rows."""

    def __init__(
        self, options: LiveOptions, switch: Switch, job: JobColumns, rows: RowFolder
    ) -> None:
        self._options, self._switch, self._job = options, switch, job
        self._stream, self._saver = Stream(options.stride, options.keep), RowSaver(rows)
        self._inbox, self._outbox = _Backlog(), _Backlog()
        self._woken, self._closing = threading.Event(), threading.Event()
        self._reader, self._reads = PayloadReader(self._stream.columns, ()), object()
        self._task: Task | None = None  # the job's, for which rows are saved
        self._reads_for: Task | None = None  # the one that answers, or else the job's
        self._looked_at, self._max_bytes = -math.inf, MAX_SENT_BYTES  # until the job is known
        self._counts = Counter[str](messages=0, rows=0, answers=0, alarms=0, short_runs=0)
        self._left_out, self._logged = Counter[str](), dict[str, float]()
        route = Route(options.address, options.read, retained=False)
        self._link = Link(lambda _: route, f"edgefl{uuid.uuid4().hex[:16]}", self._arrived)

    @contextmanager
    def running(self) -> Iterator[None]:
        """What has come is answered and saved before it ends."""
        worker = threading.Thread(target=self._work, daemon=True)
        with self._link:
            worker.start()
            try:
                yield
            finally:
                self._closing.set()
                self._woken.set()
                worker.join()

    def status(self) -> dict[str, Any]:
        return {
            **self._counts,
            "saved": self._saver.saved,
            "series": len(self._stream.series),
            "forgotten_series": self._stream.series.forgotten,
            "left_out": dict(self._left_out),
            "problem": self._link.problem,
        }

    def _arrived(self, event: Packet | Connected) -> None:
        """On the network's thread."""
        if isinstance(event, Connected):
            log.info("reading %s", ", ".join(self._options.read))
        elif not (self._closing.is_set() or self._options.is_written(event.topic)):
            payload = event.payload[: self._max_bytes + 1]  # enough to refuse it
            if not self._inbox.add((event.topic, payload, time.monotonic())):
                self._note(event.topic, TOO_FAST)
        self._woken.set()

    def _work(self) -> None:
        waiting = self._inbox.messages
        while waiting or not self._closing.is_set():
            if not waiting:
                self._woken.wait(RETRY_S if self._is_sending() else IDLE_S)
                self._woken.clear()
            try:
                self._answer([self._inbox.pop() for _ in range(min(len(waiting), BATCH_MESSAGES))])
                self._send()
                self._saver.flush_if_due()
            except Exception:  # whatever it is, later readings still need their answers
                log.exception("some messages could not be answered")
        self._saver.flush()
        deadline = time.monotonic() + FINISH_WITHIN_S
        while self._is_sending() and time.monotonic() < deadline:
            time.sleep(RETRY_S)
            self._send()

    def _is_sending(self) -> bool:
        return bool(self._outbox.messages) and not self._link.problem

    def _answer(self, messages: list[Message]) -> None:
        unanswered = self._follow() if messages else None
        self._counts["messages"] += len(messages)
        if unanswered in (NO_JOB, NO_PATHS):
            for topic, *_ in messages:
                self._note(topic, unanswered)
            return
        for row in self._stream.taking(self._rows_in(messages)):
            self._counts["rows"] += row.is_read
            if problem := row.problem or unanswered:
                self._note(row.source, problem)
            self._counts["short_runs"] += row.ends_short_run
            if row.ends_short_run and self._may_log(SHORT_RUN):
                log.warning(SHORT_RUN, shown(row.source), self._counts["short_runs"])
            for each in row.answers:
                self._counts["alarms"] += each["prediction"] is True
                answer = msgspec.json.encode(each | {"topic": row.source})
                if not self._outbox.add((self._options.topic_for(row.source), answer, 0)):
                    self._note(row.source, UNSENT)
            if self._task:
                self._saver.add(row, self._task)

    def _rows_in(self, messages: list[Message]) -> Iterator[Row]:
        for topic, payload, arrived in messages:
            try:
                found = self._reader.rows(topic, payload, arrived)
                check_sent([cells for _, cells in found], self._reads_for)
            except BadRow as bad:
                if bad.cause != OWN_ANSWER:
                    self._note(topic, bad)
            except EdgeflError as error:
                self._note(topic, BadRow("payload too large", str(error)))
            else:
                yield from (Row(series, cells, arrived) for series, cells in found)

    def _follow(self) -> BadRow | None:
        """Takes up a new release or job. Returns why rows get no answer, if they get none."""
        loaded = self._switch.loaded
        if time.monotonic() - self._looked_at > IDLE_S:
            self._task = self._job.task(self._switch.status["bundle"])
            self._looked_at = time.monotonic()
        if not (task := loaded.predictor.task if loaded else self._task):
            return NO_JOB
        if task.input_columns().paths and task.spec.modality not in MEDIA:
            return NO_PATHS
        self._reads_for = task
        self._stream.use(task, loaded.predictor if loaded else None)
        columns, saved = self._stream.columns, (self._task or task).columns()
        others = (*saved.text, *saved.numbers, *filter(None, [saved.time]), *self._options.keep)
        if self._reads != (columns, others):
            self._reader = PayloadReader(columns, others, saved.lists)
            self._reads = columns, others
            self._max_bytes = self._reader.max_bytes
        return None if loaded else NO_RELEASE

    def _send(self) -> None:
        """Answers wait while the link is down or full, and keep their order."""
        waiting = self._outbox.messages
        while waiting and self._link.offer(*waiting[0][:2]):
            self._outbox.pop()
            self._counts["answers"] += 1

    def _may_log(self, cause: str) -> bool:
        if is_due := time.monotonic() - self._logged.get(cause, -math.inf) > LOG_EVERY_S:
            self._logged[cause] = time.monotonic()
        return is_due

    def _note(self, topic: str, bad: BadRow) -> None:
        self._left_out[bad.cause] += 1
        if self._may_log(bad.cause):
            total = self._left_out[bad.cause]
            log.warning("no answer to %s: %s (%d such so far)", shown(topic), bad.message, total)
