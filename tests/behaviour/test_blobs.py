"""A `Blob` is stored once, is readable wherever its holder is, and is deleted with its last holder."""

import asyncio
import base64
import hashlib
import random
from typing import Annotated, TypeVar

import pytest
from pydantic import BaseModel, PlainValidator, SkipValidation, ValidationError

from raybus import (
    END,
    Agent,
    App,
    Blob,
    Context,
    Event,
    Failure,
    Graph,
    Human,
    InvalidValue,
    JournalError,
    Limits,
    Message,
    NotFound,
    State,
    SystemStopped,
    TooLarge,
    on,
    testing,
)
from raybus.actors.client.blob_transfer import BlobTransfer
from raybus.actors.protocol.blobs import CHUNK_BYTES, MAX_BLOB_BYTES, invalidate_references
from raybus.actors.serialization import compute_fingerprint, get_codec
from raybus.actors.sharding import get_shard
from tests.behaviour.test_forget import find_leaks, storage, wait_until_runs_end  # noqa: F401
from tests.support.journals import run_app

pytestmark = pytest.mark.usefixtures("short_heartbeat_interval")

T = TypeVar("T")
MARKER = "MRI of the left knee"


def make_content(size, seed=0):
    return MARKER.encode() + random.Random(seed).randbytes(size - len(MARKER))


def hash_content(content):
    return hashlib.sha256(content).hexdigest()


class Page(BaseModel):
    scans: dict[str, Blob | None] = {}


class Pass(Message):
    file: Blob
    remaining: int = 0


class Passed(Message):
    file: Blob
    digest: str


class Save(Message):
    file: Blob | None = None
    name: str = "scan"


class Share(Message):
    to: str
    seed: int
    size: int = 100_000
    delay: float | None = None


class Render(Message):
    seed: int


class Archive(State):
    page: Page = Page()
    names: list[str] = []


class Courier(Agent):
    @on
    async def pass_file(self, message: Pass) -> Pass | Passed:
        if message.remaining:
            return Pass(file=message.file, remaining=message.remaining - 1)
        return Passed(file=message.file, digest=hash_content(await message.file.read_bytes()))

    @on
    async def share_file(self, share: Share, ctx: Context) -> None:
        file = Blob.from_bytes(make_content(share.size, share.seed))
        ctx.publish(Save(file=file), session=share.to.swapcase(), delay=share.delay)
        ctx.publish(Save(name="note"), session=share.to.swapcase(), delay=share.delay)


class Archivist(Agent):
    @on
    def save_file(self, save: Save, archive: Archive) -> None:
        archive.page.scans[save.name] = save.file
        archive.names.append(save.name)

    @on
    def render_file(self, render: Render, archive: Archive) -> None:
        archive.page.scans["scan"] = Blob.from_bytes(make_content(1000, render.seed))


def make_app(**options):
    return App("clinic", Courier, Archivist, outputs=[Passed], **options)


async def read_scan(system, session):
    return await (await system.state(Archivist, session, Archive)).page.scans["scan"].read_bytes()


def list_chunk_files(directory):
    return sorted(directory.glob("*.large/*"))


async def test_blob_is_stored_once_and_not_carried_by_hops(tmp_path):
    content = make_content(2 * CHUNK_BYTES + 300_000)
    async with testing.start(make_app(limits=Limits(max_bytes=1000)), journal=tmp_path) as system:
        message = Pass(file=Blob.from_bytes(content, "image/png"), remaining=4)
        results = await asyncio.gather(*(system.run(message) for _ in range(3)))
        for output in (result.output for result in results):
            assert (output.file.size, output.file.media_type, output.file) == (len(content), "image/png", message.file)
            assert (output.digest, await output.file.read_bytes()) == (hash_content(content), content)
        reference = {"$blob": hash_content(content), "size": len(content), "media_type": "image/png"}
        assert results[0].to_dict()["outputs"][0]["payload"]["file"] == reference
    assert sum(path.stat().st_size for path in list_chunk_files(tmp_path)) == len(content)
    assert sum(path.stat().st_size for path in tmp_path.glob("*.db*")) < 200_000
    with pytest.raises(SystemStopped, match="no open system"):
        await output.file.read_bytes()


async def test_blobs_cross_shards_survive_resharding_and_are_erased_by_forget(storage):  # noqa: F811
    location, directory = storage
    sessions = ["ward-a", "ward-d"]
    assert {get_shard(session, 2) for session in sessions} == {0, 1}
    size = CHUNK_BYTES + 100
    async with run_app(make_app(shards=2), location) as system:
        for session in sessions:
            await system.run(Share(to=session.swapcase(), seed=1, size=size), session="desk")
        await wait_until_runs_end(system)
    async with run_app(make_app(shards=3), location) as system:
        for session in sessions:
            assert (await system.state(Archivist, session, Archive)).names == ["scan", "note"]
        await system.forget(sessions[0])
        assert await read_scan(system, sessions[1]) == make_content(size, 1)
        if not location.startswith("redis"):  # Redis writes its files later.
            assert find_leaks(directory, [MARKER])
        await system.forget(sessions[1])
        assert find_leaks(directory, [MARKER]) == []
        assert len(await system.runs(session="desk")) == 2


async def test_backup_has_the_blobs(tmp_path):
    async with testing.start(make_app(), journal=tmp_path / "journal") as system:
        await system.run(Save(file=Blob.from_bytes(make_content(300_000))), session="ward")
        await system.create_backup(tmp_path / "backup")
    async with testing.start(make_app(), journal=tmp_path / "backup") as system:
        assert await read_scan(system, "ward") == make_content(300_000)


async def test_blob_is_deleted_with_its_last_run_or_state():
    async with testing.start(make_app(keep=100)) as system:
        passed = (await system.run(Pass(file=Blob.from_bytes(b"only in a run")))).output.file
        saved = (await system.run(Pass(file=Blob.from_bytes(b"saved")))).output.file
        await system.run(Save(file=saved), session="ward")
        anonymous_session = (await system.run(Render(seed=2))).session
        anonymous = (await system.state(Archivist, anonymous_session, Archive)).page.scans["scan"]
        assert await anonymous.read_bytes() == make_content(1000, 2)
        await system.advance(130)
        for blob in (passed, anonymous):
            with pytest.raises(NotFound, match="deleted with the last run or state"):
                await blob.read_bytes()
        with pytest.raises(NotFound, match="is not in the journal"):
            await system.publish(Pass(file=passed))
        assert await system.runs() == []
        assert await read_scan(system, "ward") == b"saved"
        await system.run(Render(seed=3), session="ward")
        assert await saved.read_bytes() == b"saved"  # The run that replaced it retains the earlier state.
        await system.advance(130)
        with pytest.raises(NotFound):
            await saved.read_bytes()
        assert await read_scan(system, "ward") == make_content(1000, 3)


async def test_cached_state_releases_a_replaced_blob():
    async with testing.start(make_app(keep=100)) as system:
        await system.run(Save(name="x" * 100_000), session="ward")
        files = []
        for seed in range(3):
            await system.run(Render(seed=seed), session="ward")
            files.append((await system.state(Archivist, "ward", Archive)).page.scans["scan"])
        await system.advance(130)
        assert await files[2].read_bytes() == make_content(1000, 2)
        for file in files[:2]:
            with pytest.raises(NotFound):
                await file.read_bytes()


async def test_delayed_message_holds_its_blob():
    async with testing.start(make_app(keep=10, shards=2)) as system:
        await system.publish(Share(to="WARD", seed=4, delay=50))
        await system.advance(80)
        assert await read_scan(system, "ward") == make_content(100_000, 4)


async def test_map_preserves_session_order_around_uploads():
    files = [Blob.from_bytes(make_content(50_000, index)) if index % 3 == 0 else None for index in range(12)]
    messages = [Save(file=file, name=str(index)) for index, file in enumerate(files)]
    async with testing.start(make_app()) as system:
        assert {result.status async for result in system.map(messages, session=lambda _: "ward")} == {"done"}
        assert (await system.state(Archivist, "ward", Archive)).names == [message.name for message in messages]


async def test_batched_sync_turns_store_their_blobs():
    async with testing.start(make_app()) as system:
        sessions = [result.session async for result in system.map(Render(seed=seed) for seed in range(60))]
        for seed, session in enumerate(sessions):
            assert await read_scan(system, session) == make_content(1000, seed)


class Sign(Message):
    file: Blob


class Signed(Message):
    file: Blob


def render_page(seed: int) -> Blob:
    return Blob.from_bytes(make_content(1000, seed))


def append_suffix(file: Blob, template: T) -> T:
    return type(template)(scans={"copy": Blob.from_bytes(b"copy of %d" % file.size)})


class Notary(Agent):
    @on
    async def notarize(self, render: Render, archive: Archive, ctx: Context) -> Passed:
        file = await ctx.step("render", render_page, render.seed)
        archive.page = await ctx.step("copy", append_suffix, file, Page())
        signed = await ctx.ask(Sign(file=Blob.from_bytes(await file.read_bytes() + b" asked")), Signed)
        return Passed(file=signed.file, digest=hash_content(await signed.file.read_bytes()))


async def test_steps_asks_and_answers_survive_a_crash_at_every_point():
    async def scenario(system):
        run = await system.publish(Render(seed=5), session="ward")
        await system.settle()
        while not (requests := await system.requests(Sign)):
            await asyncio.sleep(0)
        content = await requests[0].message.file.read_bytes() + b" signed"
        await system.answer(requests[0].id, Signed(file=Blob.from_bytes(content)))
        assert await (await run.result()).output.file.read_bytes() == make_content(1000, 5) + b" asked signed"
        assert await (await system.state(Notary, "ward", Archive)).page.scans["copy"].read_bytes() == b"copy of 1000"

    app = App("notary", Notary, Human(Sign, Signed), outputs=[Passed])
    assert len(await testing.check_recovery(app, scenario)) > 5


@pytest.mark.parametrize("victim", ["broker", "courier"])
async def test_crash_between_upload_and_commit_leaves_one_copy(tmp_path, monkeypatch, victim):
    store_blobs, is_uploaded, is_crashed = BlobTransfer.store_blobs, asyncio.Event(), asyncio.Event()

    async def store_and_pause(self, *arguments):
        await store_blobs(self, *arguments)
        is_uploaded.set()
        await is_crashed.wait()

    monkeypatch.setattr(BlobTransfer, "store_blobs", store_and_pause)
    async with testing.start(make_app(), journal=tmp_path) as system:
        await system.publish(Share(to="WARD", seed=6, size=300_000), session="desk")
        await is_uploaded.wait()
        await system.crash(victim)
        is_crashed.set()
        await system.advance(5)
        assert await read_scan(system, "ward") == make_content(300_000, 6)
        assert len(list_chunk_files(tmp_path)) == 1
        await system.forget("ward")
        assert find_leaks(tmp_path, [MARKER]) == []


async def test_upload_without_a_publish_expires(tmp_path):
    async with testing.start(make_app(keep=5000, limits=Limits(max_bytes=50)), journal=tmp_path) as system:
        with pytest.raises(TooLarge):
            await system.publish(Pass(file=Blob.from_bytes(make_content(300_000))))
        assert len(list_chunk_files(tmp_path)) == 1
        await system.advance(4200)
        assert list_chunk_files(tmp_path) == []


@pytest.mark.parametrize(("fault", "cause"), [("missing", "its file .* is missing"), ("flipped", "fails its checksum")])
async def test_corrupt_blob_fails_only_its_readers_and_is_repaired_by_a_publish(tmp_path, fault, cause):
    content = make_content(300_000)
    async with testing.start(make_app(), journal=tmp_path) as system:
        await system.run(Save(file=Blob.from_bytes(content)), session="ward")
        await system.run(Render(seed=7), session="other")
    (path,) = list_chunk_files(tmp_path)
    path.unlink() if fault == "missing" else path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    async with testing.start(make_app(), journal=tmp_path) as system:
        with pytest.raises(JournalError, match=f"The blob {hash_content(content)}.* is corrupt: .*{cause}"):
            await read_scan(system, "ward")
    async with testing.start(make_app(shards=2), journal=tmp_path) as system:
        with pytest.raises(JournalError, match="is corrupt"):
            await read_scan(system, "ward")
        assert await read_scan(system, "other") == make_content(1000, 7)
        await system.run(Save(file=Blob.from_bytes(content), name="again"), session="ward")
        assert await read_scan(system, "ward") == content


async def test_external_json_has_inline_content_and_no_references():
    content = make_content(500)
    reference = {"$blob": hash_content(content), "size": len(content), "media_type": None}
    async with testing.start(make_app()) as system:
        inline = {"$base64": base64.b64encode(content).decode(), "media_type": "image/png"}
        output = (await system.run(Event(topic="pass", payload={"file": inline, "remaining": 1}))).output
        assert (await output.file.read_bytes(), output.file.media_type) == (content, "image/png")
        with pytest.raises(InvalidValue, match=r"Pass.file: .*a reference to a blob is not accepted"):
            await system.publish(Event(topic="pass", payload={"file": reference}))
        with pytest.raises(InvalidValue, match="not valid base64"):
            await system.publish(Event(topic="pass", payload={"file": {"$base64": "?"}}))
    with pytest.raises(ValidationError, match="a reference to a blob is not accepted"):
        Pass.model_validate({"file": reference})


async def test_graph_fallback_gets_real_blobs_and_no_forged_ones():
    received = []

    class Inbound(Message):
        payload: dict

    class Relay(Agent):
        @on
        async def relay_payload(self, inbound: Inbound) -> Event:
            return Event(topic="sign", payload=inbound.payload)

    async def fail_node(sign: Sign) -> Sign:
        raise InvalidValue("rejected")

    async def read_file(sign: Sign, failure: Failure) -> None:
        received.append(await sign.file.read_bytes())

    graph = Graph("signing", Sign)
    graph.add(fail_node, then=END)
    graph.fallback(read_file)
    async with testing.start(App("signing", graph, Relay, outputs=[Sign])) as system:
        await system.run(Sign(file=Blob.from_bytes(b"secret")), check=False)
        reference = {"$blob": hash_content(b"secret"), "size": 6, "media_type": None}
        result = await system.run(Inbound(payload={"file": reference}), check=False)
    assert (received, result.status) == ([b"secret"], "failed")
    assert invalidate_references(rb'{"\u0024bl\u006Fb" : "$blob"}') == b'{"$rejected_blob" : "$blob"}'


def test_constructors_validate_their_arguments(tmp_path):
    (tmp_path / "scan.pdf").write_bytes(b"%PDF")
    assert Blob.from_path(tmp_path / "scan.pdf") == Blob.from_bytes(bytearray(b"%PDF"), "application/pdf")
    with (tmp_path / "large").open("wb") as file:
        file.truncate(MAX_BLOB_BYTES + 1)
    with pytest.raises(TooLarge, match=r"256 MiB.*has 268,435,457"):
        Blob.from_path(tmp_path / "large")
    with pytest.raises(TooLarge, match="data has 268,435,457"):
        Blob.from_bytes(bytes(MAX_BLOB_BYTES + 1))
    with pytest.raises(TypeError, match=r"text.encode"):
        Blob.from_bytes("text")
    with pytest.raises(TypeError, match="from_bytes"):
        Blob(b"data")
    with pytest.raises(ValidationError, match=r"expected Blob.from_bytes"):
        Pass(file=b"data")


def test_model_with_its_own_init_loads_only_stored_references():
    class Attachment(BaseModel):
        file: Blob

        def __init__(self, **fields):
            super().__init__(**fields)

    codec, attachment = get_codec(Attachment), Attachment(file=Blob.from_bytes(b"scan"))
    assert codec.load(codec.dump(attachment)) == attachment
    with pytest.raises(InvalidValue, match="a reference to a blob is not accepted"):
        codec.load_strict(codec.dump(attachment))


@pytest.mark.parametrize(
    "annotation",
    [SkipValidation[Blob], SkipValidation[list[Blob]], Annotated[Blob, PlainValidator(lambda value: value)]],
)
def test_blob_with_a_replaced_validator_is_rejected(annotation):
    class Attachment(BaseModel):
        file: annotation

    with pytest.raises(InvalidValue, match="SkipValidation or PlainValidator"):
        get_codec(Attachment)


def test_content_identifies_a_step_argument():
    fingerprints = [compute_fingerprint(Blob.from_bytes(content)) for content in (b"a", b"a", b"b")]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@pytest.mark.parametrize("name_length", [1, 40_000])
async def test_rerun_reads_a_blob_that_a_purged_run_has_replaced(name_length):
    contents = []

    class Review(Message):
        pass

    class Reviewed(Message):
        pass

    class Reviewer(Archivist):
        @on
        async def review_scan(self, review: Review, archive: Archive) -> Reviewed | None:
            contents.append(await archive.page.scans["scan"].read_bytes())
            archive.names.append("reviewed")
            return Reviewed() if len(contents) > 1 else None

    class Asker(Agent):
        @on
        async def request_review(self, share: Share, ctx: Context) -> None:
            await ctx.ask(Review(), Reviewed)

    async with testing.start(App("clinic", Asker, Reviewer, keep=100)) as system:
        await system.run(Save(name="x" * name_length), session="ward")
        await system.run(Render(seed=1), session="ward")
        original = (await system.state(Reviewer, "ward", Archive)).page.scans["scan"]
        run = await system.publish(Share(to="", seed=0), session="ward")
        await run.result(check=False)
        await system.run(Render(seed=2), session="ward")
        await system.advance(130)
        await run.retry()
        await run.result()
        assert contents == [make_content(1000, 1)] * 2
        await system.advance(130)
        current = (await system.state(Reviewer, "ward", Archive)).page.scans["scan"]
        assert await current.read_bytes() == make_content(1000, 2)
        with pytest.raises(NotFound):
            await original.read_bytes()
