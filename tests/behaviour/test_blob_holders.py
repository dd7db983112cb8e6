"""No deletion removes a blob that is still in use, and no change of a state leaves its old blob behind."""

import asyncio
from typing import Annotated

import pytest
from pydantic import AfterValidator

from raybus import Agent, App, Blob, Context, Human, Message, NotFound, State, on, testing
from raybus.actors.client.blob_transfer import BlobTransfer

CONTENT = b"the signed lease of apartment 4"


class Send(Message):
    pass


class Resend(Message):
    target: str


class Attach(Message):
    file: Blob | None


class Approve(Message):
    pass


class Approved(Message):
    file: Blob


class Review(Message):
    pass


class Reviewed(Message):
    pass


class Attachment(State):
    file: Blob | None = None
    padding: str = ""


class Recipient(Agent):
    @on
    async def attach_file(self, attach: Attach, attachment: Attachment) -> None:
        attachment.file = attach.file


class Sender(Agent):
    @on
    async def send_file(self, send: Send, ctx: Context) -> None:
        ctx.publish(Attach(file=Blob.from_bytes(CONTENT)), session="tenant")

    @on
    async def resend_file(self, resend: Resend, attachment: Attachment, ctx: Context) -> Approve | Approved | None:
        if resend.target == "session":
            ctx.publish(Attach(file=Blob.from_bytes(CONTENT)), session="landlord")
        elif resend.target == "state":
            attachment.file = Blob.from_bytes(CONTENT)
        else:
            return Approve() if resend.target == "answer" else Approved(file=Blob.from_bytes(CONTENT))


class Start(Message):
    target: str


class Starter(Agent):
    @on
    async def schedule_sends(self, start: Start, ctx: Context) -> Send:
        ctx.publish(Resend(target=start.target), delay=10)
        return Send()


class Asker(Agent):
    @on
    async def request_review(self, start: Start, ctx: Context) -> None:
        await ctx.ask(Review(), Reviewed)


@pytest.mark.parametrize("deletion", ["forget", "replace and purge"])
@pytest.mark.parametrize("target", ["output", "state", "session", "answer"])
async def test_deletion_between_upload_and_commit_keeps_the_blob(monkeypatch, target, deletion):
    store_blobs, is_uploaded, is_deleted = BlobTransfer.store_blobs, asyncio.Event(), asyncio.Event()

    async def store_and_pause(self, *arguments):
        await store_blobs(self, *arguments)
        is_uploaded.set()
        await is_deleted.wait()

    async def continue_run():
        await system.advance(10)
        if target == "answer":
            await system.answer((await system.requests())[0].id, Approved(file=Blob.from_bytes(CONTENT)))

    app = App("lease", Starter, Sender, Recipient, Human(Approve, Approved), outputs=[Approved], keep=20)
    async with testing.start(app) as system:
        run = await system.publish(Start(target=target), session="agency")
        await system.settle()
        monkeypatch.setattr(BlobTransfer, "store_blobs", store_and_pause)
        continuation = asyncio.create_task(continue_run())
        await is_uploaded.wait()
        if deletion == "forget":
            await system.forget("tenant")
        else:
            await system.run(Attach(file=None), session="tenant")
            await system.advance(25)
        assert await system.runs(session="tenant") == []
        is_deleted.set()
        await continuation
        result = await run.result()
        await system.settle()
        agent, session = (Recipient, "landlord") if target == "session" else (Sender, "agency")
        holder = result.output if result.outputs else await system.state(agent, session, Attachment)
        assert await holder.file.read_bytes() == CONTENT


async def test_forget_of_the_last_recipient_deletes_a_blob_that_two_turns_sent():
    async with testing.start(App("lease", Starter, Sender, Recipient, outputs=[Approve, Approved])) as system:
        await system.publish(Start(target="session"), session="agency")
        await system.advance(20)
        file = (await system.state(Recipient, "landlord", Attachment)).file
        await system.forget("tenant")
        assert await file.read_bytes() == CONTENT
        await system.forget("landlord")
        with pytest.raises(NotFound):
            await file.read_bytes()


async def test_forget_of_a_recipient_keeps_the_blob_of_an_earlier_state():
    contents = []

    class Reviewer(Agent):
        @on
        async def attach_file(self, send: Send, attachment: Attachment) -> None:
            attachment.file, attachment.padding = Blob.from_bytes(CONTENT), "x" * 10_000

        @on
        async def review_file(self, review: Review, attachment: Attachment, ctx: Context) -> Reviewed | None:
            contents.append(await attachment.file.read_bytes())
            if len(contents) == 1:
                ctx.publish(Attach(file=attachment.file), session="tenant")
            attachment.file = None
            return Reviewed() if len(contents) > 1 else None

    async with testing.start(App("lease", Asker, Reviewer, Recipient, keep=100)) as system:
        await system.run(Send(), session="agency")
        run = await system.publish(Start(target=""), session="agency")
        await system.advance(130)
        await system.forget("tenant")
        await run.retry()
        await run.result()
        assert contents == [CONTENT] * 2


@pytest.mark.parametrize("padding_bytes", [0, 40_000])
@pytest.mark.parametrize("new_content", [b"second draft", None])
async def test_rerun_releases_the_blob_of_the_state_that_it_replaces(padding_bytes, new_content):
    contents = [CONTENT, new_content]

    class Reviewer(Agent):
        @on
        async def review_file(self, review: Review, attachment: Attachment) -> Reviewed | None:
            content = contents.pop(0)
            attachment.file, attachment.padding = content and Blob.from_bytes(content), "x" * padding_bytes
            return None if contents else Reviewed()

    async with testing.start(App("lease", Asker, Reviewer, keep=100)) as system:
        run = await system.publish(Start(target=""), session="agency")
        await run.result(check=False)
        old_file = (await system.state(Reviewer, "agency", Attachment)).file
        await run.retry()
        await run.result()
        await system.advance(130)
        new_file = (await system.state(Reviewer, "agency", Attachment)).file
        assert (new_file and await new_file.read_bytes()) == new_content
        with pytest.raises(NotFound):
            await old_file.read_bytes()


async def test_blob_that_a_new_validator_drops_is_released(tmp_path):
    class EmptyAttachment(State):
        file: Annotated[Blob | None, AfterValidator(lambda _: None)] = None
        padding: str = ""

    class NewRecipient(Agent):
        @on
        async def attach_file(self, attach: Attach, attachment: EmptyAttachment) -> None: ...

    async with testing.start(App("lease", Recipient), journal=tmp_path) as system:
        await system.run(Attach(file=Blob.from_bytes(CONTENT)), session="tenant")
        file = (await system.state(Recipient, "tenant", Attachment)).file
    new_app = App("lease", NewRecipient.options(name="recipient"), keep=100)
    async with testing.start(new_app, journal=tmp_path) as system:
        await system.run(Attach(file=None), session="tenant")
        await system.advance(130)
        with pytest.raises(NotFound):
            await file.read_bytes()
