"""Configures logging at import, which happens in the script's process and again in the agent's."""

import contextvars
import logging
import logging.config
from decimal import Decimal

from raybus import Agent, Message, on

REQUEST_ID = contextvars.ContextVar("request_id", default="none")


def add_request_id(record):
    record.request_id = REQUEST_ID.get()
    return True


def add_prefix(record):
    record.msg = f"audit: {record.msg}"
    return True


logging.config.dictConfig(
    {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"request": {"format": "[%(request_id)s] %(message)s"}},
        "handlers": {
            "console": {"class": "logging.StreamHandler"},
            "file": {
                "class": "logging.FileHandler",
                "filename": "audit.log",
                "delay": True,
                "formatter": "request",
                "filters": [add_request_id],
            },
        },
        "root": {"handlers": ["console"]},
        "loggers": {
            "audit": {"level": "INFO", "handlers": ["file"], "filters": [add_prefix]},
            "isolated": {"handlers": ["console"], "propagate": False},
        },
    }
)


class AuditRequest(Message):
    pass


class AuditAgent(Agent):
    def __init__(self, log_path: str) -> None:
        logging.getLogger("replica").addHandler(logging.FileHandler(log_path))

    @on
    async def audit(self, request: AuditRequest) -> None:
        REQUEST_ID.set("r-17")
        logging.getLogger("audit").debug("accepted", extra={"usage": {"tokens": [3, 4], "cost": Decimal("0.10")}})
        logging.getLogger("isolated").warning("not propagated")
        logging.getLogger("replica").warning("from the replica")
