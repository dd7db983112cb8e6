"""Audit a company from its invoices and the news, and bill for the report exactly once.

    python examples/risk_audit.py "Example Freight"
    python examples/risk_audit.py --kill-billing

A planner starts a SQL extraction and a news search concurrently, and a join builds the report. Compliance, billing and
a logger subscribe to it, and no other agent refers to them. The first run creates a SQLite file of fictional companies.
With --kill-billing, the billing agent is killed between its charge and its commit, and still charges only once.
"""

import argparse
import asyncio
import os
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from platformdirs import user_data_path

from raybus import Agent, App, Context, Event, Message, RaybusError, System, on

FEE_CENTS = 4900
RISK_NEWS_QUERY = "fraud OR lawsuit OR fined OR default OR recall"
DEFAULT_DATABASE = user_data_path("raybus-examples") / "risk_audit.db"
SAMPLE_DATABASE_SQL = """
BEGIN;
CREATE TABLE invoices (company TEXT, cents INTEGER, days_late INTEGER);
INSERT INTO invoices VALUES
    ('Example Freight', 1200000, 0), ('Example Freight', 830000, 95), ('Example Freight', 410000, 40),
    ('Sample Foods', 560000, 0), ('Sample Foods', 90000, 3);
CREATE VIRTUAL TABLE news USING fts5(company UNINDEXED, headline);
INSERT INTO news VALUES
    ('Example Freight', 'Example Freight fined over customs papers'),
    ('Example Freight', 'Example Freight opens a depot'),
    ('Sample Foods', 'Sample Foods wins a supermarket contract');
CREATE TABLE charges (key TEXT PRIMARY KEY, run TEXT, cents INTEGER);
COMMIT;
"""


class Audit(Message, topic="audit.requested"):
    company: str


class Extract(Message, topic="audit.sql.query"):
    company: str
    days_late: int


class Exposure(Message, topic="audit.sql.rows"):
    company: str
    cents: int
    late_cents: int


class Search(Message, topic="audit.news.query"):
    company: str
    terms: str


class News(Message, topic="audit.news.hits"):
    headlines: list[str]


class Report(Message, topic="audit.report"):
    company: str
    risk: str
    summary: str


class ComplianceDecision(Message, topic="audit.verdict"):
    escalate: bool


class Charged(Message, topic="audit.charged"):
    cents: int


def execute_sql(database: Path, sql: str, *values: object) -> list[sqlite3.Row]:
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(sql, values).fetchall()


class Planner(Agent):
    @on
    async def plan(self, audit: Audit) -> tuple[Extract, Search]:
        return Extract(company=audit.company, days_late=30), Search(company=audit.company, terms=RISK_NEWS_QUERY)


class DatabaseAgent(Agent):
    def __init__(self, database: Path) -> None:
        self.database = database


class Extractor(DatabaseAgent):
    @on
    def extract(self, request: Extract) -> Exposure:
        sql = "SELECT total(cents), total(cents * (days_late > ?)) FROM invoices WHERE company = ?"
        ((cents, late_cents),) = execute_sql(self.database, sql, request.days_late, request.company)
        return Exposure(company=request.company, cents=cents, late_cents=late_cents)


class Searcher(DatabaseAgent):
    @on
    def search(self, request: Search) -> News:
        sql = "SELECT headline FROM news WHERE news MATCH ? AND company = ? ORDER BY rank"
        return News(
            headlines=[headline for (headline,) in execute_sql(self.database, sql, request.terms, request.company)]
        )


class Reporter(Agent):
    def __init__(self, model: str | None) -> None:
        self.writer = None
        if model:
            import pydantic_ai

            self.writer = pydantic_ai.Agent(model, instructions="Sum up these facts for an auditor, in two sentences.")

    @on
    async def report(self, exposure: Exposure, news: News, ctx: Context) -> Report:
        risk_signal_count = (exposure.late_cents > exposure.cents / 4) + bool(news.headlines)
        summary = (
            f"{exposure.company} owes {exposure.cents / 100:,.2f}, of which {exposure.late_cents / 100:,.2f} is late. "
            f"Bad news: {'; '.join(news.headlines) or 'none'}."
        )
        if self.writer is not None:
            from raybus import llm

            summary = (await llm.run(ctx, self.writer, summary)).output
        return Report(company=exposure.company, risk=("low", "medium", "high")[risk_signal_count], summary=summary)


class Compliance(Agent):
    @on
    async def check(self, report: Report) -> ComplianceDecision:
        return ComplianceDecision(escalate=report.risk == "high")


class Billing(Agent):
    def __init__(self, database: Path, should_crash: bool) -> None:
        self.database, self.should_crash = database, should_crash

    @on
    def charge(self, report: Report, ctx: Context) -> Charged:
        # ctx.key is the same on every attempt, so the charge is inserted once. Payment APIs accept such idempotency
        # keys.
        execute_sql(self.database, "INSERT OR IGNORE INTO charges VALUES (?, ?, ?)", ctx.key, ctx.run, FEE_CENTS)
        if self.should_crash and ctx.attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return Charged(cents=FEE_CENTS)


class Log(Agent):
    @on("audit.>", observe=True)
    async def log_event(self, event: Event) -> None:
        print(f"log: {event.source or 'you'} -> {event.topic}")


def build_app(database: Path = DEFAULT_DATABASE, model: str | None = None, kill_billing: bool = False) -> App:
    """Return the app. Creates the sample database if `database` does not exist."""
    if not database.exists():
        database.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(database)) as connection:
            connection.executescript(SAMPLE_DATABASE_SQL)
    return App(
        "risk_audit",
        Planner,
        Extractor.bind(database),
        Searcher.bind(database),
        Reporter.bind(model),
        Compliance,
        Billing.bind(database, kill_billing),
        Log,
        outputs=[Report, ComplianceDecision, Charged],
    )


async def run_audit(system: System, database: Path, company: str) -> str:
    """Audit a company, and return the text to print."""
    result = await system.run(Audit(company=company))
    report = result.one(Report)
    ((charge_count, cents),) = execute_sql(
        database, "SELECT count(*), total(cents) FROM charges WHERE run = ?", result.id
    )
    restart_count = sum(agent.restarts for agent in await system.agents() if agent.name == "billing")
    lines = [
        f"{report.company}: {report.risk} risk",
        *report.summary.splitlines(),
        f"Compliance: {'escalated' if result.one(ComplianceDecision).escalate else 'cleared'}",
        f"Charges: {charge_count}, for {cents / 100:.2f}. Restarts of billing: {restart_count}.",
    ]
    return "\n".join(line if line.isprintable() else ascii(line) for line in lines)


async def main() -> None:
    parser = argparse.ArgumentParser(description="Audit a company from its invoices and the news.")
    parser.add_argument("company", nargs="?", default="Example Freight")
    parser.add_argument("--database", type=Path, default=DEFAULT_DATABASE)
    parser.add_argument("--model", help="a Pydantic AI model to write the summary, such as openai:gpt-6.1-terra")
    parser.add_argument("--kill-billing", action="store_true", help="kill the billing agent just after it charges")
    args = parser.parse_args()
    database = args.database.resolve()
    app = build_app(database, args.model, args.kill_billing)
    companies = [company for (company,) in execute_sql(database, "SELECT DISTINCT company FROM invoices")]
    if args.company not in companies:
        parser.error(f"There are no invoices for {args.company!r}. Choose from {companies}.")
    async with app.start() as system:
        text = await run_audit(system, database, args.company)
    print(text)


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except sqlite3.Error as error:
        sys.exit(f"The database cannot be used: {error}. Set --database to the path of a new file.")
    except RaybusError as error:
        sys.exit(str(error))
