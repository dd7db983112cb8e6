"""An app for the command line tests. Its last line deliberately has no `__main__` guard."""

import os
import uuid

from pydantic import Field

from raybus import Agent, App, Context, Human, Message, on


class Note(Message):
    text: str
    nonce: str = Field(default_factory=lambda: uuid.uuid4().hex)


class Approval(Message):
    text: str


class Decision(Message):
    approved: bool


class Archived(Message):
    text: str


class Archiver(Agent):
    @on
    async def archive_note(self, note: Note, ctx: Context) -> Archived:
        print("archiving")
        if log_path := os.environ.get("ARCHIVE_LOG"):
            with open(log_path, "a") as log_file:
                print(note.text, file=log_file)
        ctx.spend(3)
        if note.text.startswith("fail") and ctx.attempt == 1:
            raise ValueError(note.text)
        if note.text.startswith("ask"):
            return Archived(text=str((await ctx.ask(Approval(text=note.text), Decision)).approved))
        return Archived(text=note.text.upper())


app = App("archive", Archiver, Human(Approval, Decision), outputs=[Archived])
print(app.run(Note(text="published by the script itself")).output)
