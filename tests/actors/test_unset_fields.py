"""`model_fields_set` survives storage, and the metadata that records it stays internal."""

from dataclasses import dataclass
from typing import Generic, TypeVar
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, RootModel, TypeAdapter
from typing_extensions import TypedDict

from raybus import Agent, App, Context, Event, InvalidValue, Message, State, on, reports, testing
from raybus.actors.protocol.metadata import strip_metadata
from raybus.actors.serialization import dump_state, get_codec, load_state
from raybus.client import validation

T = TypeVar("T")


class Address(BaseModel, frozen=True):
    city: str | None = None
    street: str | None = None


class Envelope(BaseModel, Generic[T]):
    content: T
    label: str = ""


class Directory(TypedDict):
    first: Address
    second: Address


class TreeNode(BaseModel):
    name: str = ""
    children: list["TreeNode"] = []


@dataclass
class Parcel:
    destination: Address


class ContactPatch(Message):
    phone: str | None = None
    address: Address | None = None


class Contact(State):
    phone: str | None = None
    address: Address | None = None
    notes: list[str] = []


OSLO, MAIN_STREET, COMPLETE = Address(city="Oslo"), Address(street="Main"), Address(city=None, street=None)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (ContactPatch, ContactPatch(phone=None, address=OSLO)),
        (list[Address | None], [OSLO, OSLO, None, COMPLETE, MAIN_STREET]),
        (dict[str, tuple[int, Address]], {"": (1, OSLO), "b": (2, MAIN_STREET)}),
        (dict[int, Address], {7: COMPLETE, 0: OSLO}),
        (Directory, {"second": OSLO, "first": MAIN_STREET}),
        (Parcel, Parcel(OSLO)),
        (RootModel[list[Address]], RootModel[list[Address]]([OSLO])),
        (Envelope[Address], Envelope(content=OSLO)),
        (TreeNode, TreeNode(children=[TreeNode(name="a"), TreeNode(children=[TreeNode()])])),
    ],
)
def test_unset_fields_survive_at_any_depth(annotation, value):
    adapter = TypeAdapter(annotation)
    data = get_codec(annotation).dump(value)
    loaded = get_codec(annotation).load(data)
    assert loaded == value
    assert adapter.dump_python(loaded, exclude_unset=True) == adapter.dump_python(value, exclude_unset=True)
    assert strip_metadata(data) == adapter.dump_json(value)


def test_set_members_keep_their_own_unset_fields():
    loaded = get_codec(set[Address]).load(get_codec(set[Address]).dump({OSLO, MAIN_STREET}))
    assert {address.city: address.model_fields_set for address in loaded} == {"Oslo": {"city"}, None: {"street"}}


def test_unset_fields_keep_their_values():
    class Ticket(State):
        id: UUID = Field(default_factory=uuid4)
        notes: list[str] = []

    ticket = Ticket()
    ticket.notes.append("first")
    data = dump_state(ticket, None)
    loaded, unknown_fields = load_state(Ticket, data)
    assert (loaded.id, loaded.notes, loaded.model_fields_set) == (ticket.id, ["first"], set())
    assert dump_state(loaded, unknown_fields) == data


def test_fully_set_value_is_plain_json():
    data = b'{"phone":null,"address":{"city":null,"street":null}}'
    loaded = get_codec(ContactPatch).load(data)
    assert loaded.model_fields_set == {"phone", "address"}
    assert get_codec(ContactPatch).dump(loaded) == data


def test_metadata_size_is_constant_for_uniform_lists():
    data = get_codec(list[Address]).dump([OSLO] * 10_000)
    assert len(data) - len(strip_metadata(data)) < 50


@pytest.mark.parametrize("message_type", [ContactPatch, None])
def test_external_input_cannot_contain_metadata(message_type):
    with pytest.raises(InvalidValue, match="Invalid JSON"):
        validation.parse_message("contact_patch", message_type, get_codec(ContactPatch).dump(ContactPatch(phone="1")))


class Contacts(Agent):
    @on
    async def apply_patch(self, patch: ContactPatch, contact: Contact, ctx: Context) -> None:
        async def echo_patch() -> ContactPatch:
            return patch

        for name in (await ctx.step("echo", echo_patch)).model_fields_set:
            setattr(contact, name, getattr(patch, name))


async def test_partial_update_changes_only_its_fields():
    async with testing.start(App("contacts", Contacts)) as system:
        await system.run(ContactPatch(phone="1"), session="ann")
        await system.run(Event(topic="contact_patch", payload={"address": {"city": "Oslo"}}), session="ann")
        contact = await system.state(Contacts, "ann", Contact)
    assert contact.model_dump(exclude_unset=True) == {"phone": "1", "address": {"city": "Oslo"}}


async def test_equal_message_with_known_id_is_the_same_run():
    async with testing.start(App("contacts", Contacts)) as system:
        first = await system.run(ContactPatch(phone="1"), id="patch-1")
        second = await system.run(ContactPatch(phone="1", address=None), id="patch-1")
    assert (second.id, second.steps) == (first.id, 1)


async def test_metadata_is_absent_from_events_failures_and_reports():
    payloads = []

    class Rejecter(Agent):
        @on("contact_patch")
        async def reject(self, event: Event) -> None:
            payloads.append(event.payload)
            raise RuntimeError("rejected")

    async with testing.start(App("contacts", Contacts, Rejecter)) as system:
        result = await system.run(ContactPatch(phone="1"), check=False)
        reported = [repr(await reports.run(system, result.id, clip=clip)) for clip in (None, 40)]
    assert payloads == [result.errors[0].payload] == [{"phone": "1", "address": None}]
    assert all("phone" in report and '"unset"' not in report for report in reported)
