"""Delivers a worker's log records to the driver's handlers, once each.

A module that configures logging at import does so in the driver and again in each worker. The worker's copy of such a
handler only runs its filters, which may read the worker's context, and the driver's copy emits the record.
"""

import logging
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import PosixPath, WindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from msgspec import Struct
from pydantic_core import TzInfo

from raybus.actors.text import escape_surrogates

MAX_FIELD_SIZE = 1 << 20
"""The size of one attribute of a record, in characters or pickled bytes, above which it is truncated as text."""

_SCALAR_TYPES = frozenset({type(None), bool, int, float, bytes, Decimal, UUID, date, timedelta, PosixPath, WindowsPath})
_TIMEZONE_TYPES = frozenset({type(None), timezone, ZoneInfo, TzInfo})
_call_handlers = logging.Logger.callHandlers

HandlerKey = tuple[str, str, str, int]
"""Identifies a handler across processes: its logger, its class, its destination, and its index among equal ones."""


class LogConfig(Struct, frozen=True):
    """The driver's logging configuration: levels by logger name, and the keys of its handlers."""

    levels: dict[str, int]
    handler_keys: frozenset[HandlerKey]

    def apply_levels(self) -> None:
        """Set the driver's levels on this process's loggers."""
        for name, level in self.levels.items():
            logging.getLogger(name).setLevel(level)


def get_log_config() -> LogConfig:
    """Return this process's logging configuration, without Ray's loggers, which each process configures itself."""
    loggers = [
        logger
        for logger in (logging.root, *logging.root.manager.loggerDict.copy().values())
        if isinstance(logger, logging.Logger) and logger.name.partition(".")[0] != "ray"
    ]
    return LogConfig(
        levels={logger.name: logger.level for logger in loggers if logger.level or logger is logging.root},
        handler_keys=frozenset(key for logger in loggers for key, _ in _iterate_handlers(logger)),
    )


class LogForwarder(logging.NullHandler):
    """Passes each record of a worker to `send`, encoded for `handle_record`.

    It replaces `Logger.callHandlers`, since a handler on the root logger would be removed by `dictConfig` and bypassed
    by `propagate = False`. It is also a handler of the root logger, so that `basicConfig` adds none there.
    """

    def __init__(self, config: LogConfig, send: Callable[[bytes], None]) -> None:
        super().__init__()
        self._config = config
        self._send = send
        self._logger_names = {logger_name for logger_name, *_ in config.handler_keys} | {logging.root.name}

    def install(self) -> None:
        """Start forwarding, at the driver's levels."""
        logging.root.addHandler(self)
        self._config.apply_levels()
        logging.Logger.callHandlers = lambda logger, record: self._dispatch(logger, record)  # type: ignore[method-assign, assignment]

    def uninstall(self) -> None:
        """Stop forwarding, so that this process's own handlers emit its records."""
        logging.root.removeHandler(self)
        logging.Logger.callHandlers = _call_handlers  # type: ignore[method-assign]

    def _dispatch(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        """Takes no lock, since a thread that held it would wait for an event loop that logs too."""
        should_emit: dict[HandlerKey, bool] = {}
        should_forward = has_handlers = False
        for ancestor in _iterate_ancestors(logger):
            should_forward |= ancestor.name in self._logger_names
            for key, handler in _iterate_handlers(ancestor):
                has_handlers = True
                if handler is self:
                    continue
                if key not in self._config.handler_keys:
                    should_emit[key] = False
                    if record.levelno >= handler.level:
                        handler.handle(record)
                elif handler.filters:
                    result = handler.filter(record)
                    should_emit[key] = bool(result)
                    if isinstance(result, logging.LogRecord):
                        record = result
        if should_forward:
            try:
                self._send(pickle.dumps((self._encode_fields(record), _get_filter_names(logger), should_emit)))
            except Exception:
                self.handleError(record)
        elif not has_handlers:
            _call_handlers(logger, record)  # It uses `logging.lastResort`.

    def _encode_fields(self, record: logging.LogRecord) -> dict[str, object]:
        self.format(record)  # Sets `message` and `exc_text`.
        fields = {name: value for name, value in vars(record).items() if name not in ("args", "exc_info")}
        message = fields.pop("message")
        if record.args or not isinstance(record.msg, dict):  # JSON formatters accept a dict as the message.
            fields["msg"] = message
        return {name: _encode_field(value) for name, value in fields.items()}


def handle_record(data: bytes) -> None:
    """Pass a record from a `LogForwarder` to this process's handlers, omitting what the worker has already done."""
    fields, applied_filter_names, should_emit = pickle.loads(data)
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if not logger.isEnabledFor(record.levelno):
        return
    filterer = logging.Filterer()
    filterer.filters = [item for item in logger.filters if _get_filter_name(item) not in applied_filter_names]
    if not (result := filterer.filter(record)):
        return
    if isinstance(result, logging.LogRecord):
        record = result
    if not should_emit:
        logger.callHandlers(record)
        return
    for ancestor in _iterate_ancestors(logger):
        for key, handler in _iterate_handlers(ancestor):
            if record.levelno < handler.level:
                continue
            if key not in should_emit:
                handler.handle(record)
            elif should_emit[key]:
                handler.acquire()
                try:
                    handler.emit(record)
                finally:
                    handler.release()


def _iterate_ancestors(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    """Yield `logger` and each logger that its records propagate to."""
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def _iterate_handlers(logger: logging.Logger) -> Iterator[tuple[HandlerKey, logging.Handler]]:
    counts: Counter[tuple[str, str]] = Counter()
    for handler in logger.handlers.copy():
        if isinstance(handler, logging.FileHandler):
            destination = os.path.basename(handler.baseFilename)  # Working directories differ between nodes.
        else:
            destination = "<stdout>" if getattr(handler, "stream", None) is sys.stdout else ""
        identity = type(handler).__name__, escape_surrogates(destination)
        yield (logger.name, *identity, counts[identity]), handler
        counts[identity] += 1


def _get_filter_names(logger: logging.Logger) -> list[str]:
    return list(map(_get_filter_name, logger.filters))


def _get_filter_name(log_filter: object) -> str:
    return getattr(log_filter, "__qualname__", type(log_filter).__name__)


def _encode_field(value: object) -> object:
    """Return `value` in types that the driver can unpickle, or as text if it is cyclic or too large."""
    if type(value) is not str:
        try:
            converted = _convert_value(value)
            if type(value) in (int, float) or len(pickle.dumps(converted)) <= MAX_FIELD_SIZE:
                return converted
        except RecursionError:
            pass
    return escape_surrogates(str(value)[:MAX_FIELD_SIZE])


def _convert_value(value: Any) -> object:
    if type(value) in _SCALAR_TYPES or (type(value) in (datetime, time) and type(value.tzinfo) in _TIMEZONE_TYPES):
        return value
    if isinstance(value, Mapping):
        return {_convert_value(key): _convert_value(item) for key, item in value.items()}
    for container_type in (list, tuple, set, frozenset):
        if isinstance(value, container_type):
            return container_type([_convert_value(item) for item in value])
    return escape_surrogates(str(value))
