import pytest

from raybus import END, Agent, App, Context, Limits, Message, RunFailed, State, WiringError, on, testing
from raybus.teams import Crew, Discussion, GroupChat, Job, Line, Said, Task


async def poet(chat, ctx):
    ctx.spend(100)
    return "A verse."


def critic(chat):
    return "APPROVE" if len(chat.lines) > 2 else "Again."


class TurnCount(State):
    turns: int = 0


class Clerk(Agent):
    @on
    async def speak(self, chat: Discussion, count: TurnCount) -> Said:
        count.turns += 1
        return Said(text=f"Minute {count.turns}.")


async def run_team(team, message, limits=None):
    async with testing.start(App("app", team, outputs=[team.message_type], limits=limits)) as system:
        return await system.run(message)


def list_speakers(result):
    return [line.speaker for line in result.output.lines]


async def test_a_chat_of_three_runs_thirty_rounds_on_default_settings():
    result = await run_team(GroupChat("salon", poet, critic, Clerk, rounds=30), Discussion(task="Write."))
    assert (result.status, list_speakers(result)) == ("done", ["poet", "critic", "clerk"] * 30)
    assert (len(result.outputs), result.output.last) == (1, "Minute 30.")


@pytest.mark.parametrize("second_member", [Clerk, critic])
async def test_endless_chat_is_ended_by_token_budget(second_member):
    result = await run_team(
        GroupChat("salon", poet, second_member), Discussion(task="Write."), Limits(max_tokens=2_000)
    )
    assert (result.status, result.tokens, result.output.cut_off) == ("degraded", 2_000, "tokens")
    assert list_speakers(result).count("poet") == 20


class Counter(Message, topic="teams_counter"):
    n: int = 0


class Incrementer(Agent):
    @on
    async def increment(self, counter: Counter) -> Counter:
        return Counter(n=counter.n + 1)


@pytest.mark.parametrize("rounds", [None, 30])
async def test_team_does_not_change_hop_limit_of_other_agents(rounds):
    class CounterStarter(Agent):
        @on("salon.done")
        async def start_counter(self, chat: Discussion) -> Counter:
            return Counter()

    chat = GroupChat("salon", poet, Clerk, rounds=rounds, until=lambda chat: len(chat.lines) == 40)
    async with testing.start(App("app", chat, CounterStarter, Incrementer)) as system:
        results = [await system.run(message, check=False) for message in (Counter(), Discussion(task="Write."))]
    assert [[(error.reason, error.payload) for error in result.errors] for result in results] == [
        [("hops", {"n": 10})],
        [("hops", {"n": 8})],
    ]


async def test_a_member_that_keeps_starting_the_team_is_stopped_by_the_hop_limit():
    async def restart_team(chat, ctx):
        ctx.publish(Discussion(task=chat.task + "!"), session=chat.task)
        return "Again."

    async with testing.start(App("app", GroupChat("salon", restart_team, rounds=1), outputs=[Discussion])) as system:
        await system.run(Discussion(task="Go"))
        await system.settle()
        assert [dead_letter.failure.reason for dead_letter in await system.dead_letters()] == ["hops"]
        assert len(await system.runs()) == 11


@pytest.mark.parametrize(("app_limits", "run_limits"), [(Limits(max_hops=6), None), (None, Limits(max_hops=6))])
async def test_explicit_hop_limit_counts_team_turns(app_limits, run_limits):
    async with testing.start(
        App("app", GroupChat("salon", poet, critic), outputs=[Discussion], limits=app_limits)
    ) as system:
        chat = (await system.run(Discussion(task="Write."), limits=run_limits)).output
    assert (len(chat.lines), chat.cut_off) == (6, "hops")


def test_unrouted_outputs_are_detected_if_no_member_can_ask():
    class UnroutedAgent(Agent):
        @on
        async def handle_discussion(self, chat: Discussion) -> Counter:
            return Counter()

    async def return_empty(chat):
        return ""

    App("app", GroupChat("salon", return_empty, critic, Clerk), outputs=[Discussion])
    App("app", GroupChat("salon", poet), UnroutedAgent, outputs=[Discussion])
    with pytest.raises(WiringError, match=r"^UnroutedAgent\.handle_discussion returns Counter, but no handler takes"):
        App("app", GroupChat("salon", return_empty, critic, Clerk), UnroutedAgent, outputs=[Discussion])


async def test_choosing_agent_ends_chat_with_the_string_end():
    class Chair(Agent):
        @on
        async def choose_speaker(self, chat: Discussion) -> Said:
            return Said(text="END\n" if chat.lines else "poet")

    assert list_speakers(await run_team(GroupChat("salon", poet, critic, choose=Chair), Discussion(task="Write."))) == [
        "poet"
    ]


async def test_a_chat_stops_when_its_condition_holds():
    chat = GroupChat("salon", poet, critic, until=lambda chat: "APPROVE" in chat.last)
    result = await run_team(chat, Discussion(task="Write."))
    assert (
        result.output.transcript() == "Write.\n\npoet: A verse.\n\ncritic: Again.\n\npoet: A verse.\n\ncritic: APPROVE"
    )


async def test_user_line_restarts_round_count():
    lines = [Line(speaker=name, text="Hm.") for name in ("poet", "critic", "user")]
    result = await run_team(GroupChat("salon", poet, critic, rounds=1), Discussion(task="Write.", lines=lines))
    assert list_speakers(result) == ["poet", "critic", "user", "poet", "critic"]


async def test_speakers_can_be_chosen_and_one_agent_class_can_be_two_members():
    async def choose_speaker(chat):
        return ["second", poet, Clerk, "second", END][len(chat.lines)]

    chat = GroupChat("salon", poet, Clerk, Clerk.options(name="second"), choose=choose_speaker)
    lines = (await run_team(chat, Discussion(task="Write."))).output.lines
    assert [f"{line.speaker} {line.text}" for line in lines] == [
        "second Minute 1.",
        "poet A verse.",
        "clerk Minute 1.",
        "second Minute 2.",
    ]


async def test_invalid_member_result_fails_the_chat():
    def return_none(chat):
        pass

    with pytest.raises(RunFailed, match="The member 'return_none' returned None"):
        await run_team(GroupChat("salon", poet, return_none), Discussion(task="Write."))
    with pytest.raises(RunFailed, match=r"choose returned 'poett', which is not a member. Did you mean 'poet'"):
        await run_team(GroupChat("salon", poet, choose=lambda chat: "poett"), Discussion(task="Write."))


def researcher(job):
    return f"facts on {job.goal}"


class Writer(Agent):
    @on
    async def write(self, job: Job, ctx: Context) -> Said:
        return Said(text=f"{job.task.description} from {job.result}")


async def test_crew_completes_long_task_list_in_order():
    tasks = [Task(description="Find", by="researcher"), Task(description="Draft", by="writer")] * 20
    job = (await run_team(Crew("desk", researcher, Writer, tasks=tasks), Job(goal="bees"))).output
    assert [task.result for task in job.done] == ["facts on bees", "Draft from facts on bees"] * 20
    assert job.task is None


async def test_job_tasks_are_validated_first_and_may_exceed_max_tasks():
    crew, tasks = Crew("desk", researcher), [Task(description="Find", by="researcher")] * 40
    assert len((await run_team(crew, Job(goal="bees", tasks=tasks))).output.done) == 40
    for plan, error in (
        ([*tasks, Task(description="Rest", by="nobody")], "which is not a member"),
        ([], "has no tasks"),
    ):
        with pytest.raises(RunFailed, match=error) as caught:
            await run_team(crew, Job(goal="bees", tasks=plan))
        assert caught.value.result.steps == 1


async def test_manager_assigns_tasks_until_it_returns_no_task():
    class Editor(Agent):
        @on
        async def manage(self, job: Job) -> Task | Said:
            if "Draft" in job.result:
                return Said(text="Good.")
            return Task(description=job.tasks[0].description, by="writer" if job.done else "researcher")

    crew = Crew("desk", researcher, Writer, tasks=[Task(description="Draft")], manager=Editor)
    job = (await run_team(crew, Job(goal="bees"))).output
    assert (
        job.brief()
        == "Goal: bees\n\nresearcher did: Draft\nfacts on bees\n\nwriter did: Draft\nDraft from facts on bees"
    )


async def test_endless_manager_is_stopped_by_max_tasks():
    crew = Crew("desk", researcher, manager=lambda job: Task(description="More", by="researcher"))
    with pytest.raises(RunFailed, match="has completed 25 tasks and was assigned another"):
        await run_team(crew, Job(goal="bees"))


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda: GroupChat("salon"), "has no member"),
        (lambda: GroupChat("salon", poet, poet), "'poet' is taken in the team 'salon'. Rename the function"),
        (lambda: GroupChat("salon", lambda chat: ""), "not as a lambda"),
        (lambda: GroupChat("salon", Writer), "needs one handler that takes a Discussion"),
        (lambda: GroupChat("salon", poet, until="APPROVE"), "until= must be a sync function"),
        (lambda: Crew("desk", researcher, tasks=[Task(description="Find", by="nobody")]), "which is not a member"),
    ],
)
def test_invalid_team_is_rejected(build, error):
    with pytest.raises(WiringError, match=error):
        build()
