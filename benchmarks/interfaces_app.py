"""The app that `interfaces.py` calls: one agent returns its input."""

from pydantic import BaseModel

from raybus import Agent, App, Message, on


class Row(BaseModel):
    index: int
    title: str


class Document(Message):
    text: str


class Table(Message):
    name: str
    rows: list[Row]


class DocumentCopy(Document):
    pass


class TableCopy(Table):
    pass


class Copier(Agent):
    @on
    async def copy_document(self, document: Document) -> DocumentCopy:
        return DocumentCopy(text=document.text)

    @on
    async def copy_table(self, table: Table) -> TableCopy:
        return TableCopy(name=table.name, rows=table.rows)


app = App("interfaces", Copier, outputs=[DocumentCopy, TableCopy])
