"""A chat app for the gateway's users, with internal messages, a failure and an approval."""

from raybus import Agent, App, Context, Human, Message, State, on

INTERNAL_TEXT = "vault-7731"
"""Occurs in the app's prompts and exceptions, which only an operator may read."""


class Inquiry(Message):
    text: str


class Completion(Message):
    prompt: str


class Draft(Message):
    text: str


class RefundApproval(Message):
    reason: str


class RefundDecision(Message):
    approved: bool


class Response(Message):
    text: str
    history: list[str] = []
    user: str | None = None
    tenant: str | None = None


class Transcript(State):
    texts: list[str] = []


class Concierge(Agent):
    @on
    async def answer_inquiry(self, inquiry: Inquiry, transcript: Transcript, ctx: Context) -> Response | RefundApproval:
        transcript.texts.append(inquiry.text)
        draft = await ctx.ask(Completion(prompt=f"The code is {INTERNAL_TEXT}. Answer: {inquiry.text}"), Draft)
        ctx.stream(draft.text)
        if "crash" in inquiry.text:
            raise RuntimeError(f"The code {INTERNAL_TEXT} was rejected.")
        if "refund" in inquiry.text:
            return RefundApproval(reason=inquiry.text)
        return Response(text=draft.text, history=transcript.texts, user=ctx.user, tenant=ctx.tenant)

    @on
    async def report_decision(self, decision: RefundDecision) -> Response:
        return Response(text="approved" if decision.approved else "declined")


class Drafter(Agent):
    @on
    async def complete_prompt(self, completion: Completion) -> Draft:
        return Draft(text=completion.prompt.partition("Answer: ")[2].capitalize())


def build_app(outputs=(Response,)):
    manager = Human(RefundApproval, RefundDecision, name="manager")
    return App("hotel", Concierge.options(retries=0), Drafter, manager, outputs=list(outputs))
