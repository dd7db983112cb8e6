"""An `llm.run` that was open under journal format 1 finds its records and keeps its keys."""

import shutil
from pathlib import Path

from raybus import testing
from tests.journal_v1_llm import desk


async def test_open_run_continues_from_its_records(tmp_path):
    log = desk.CallLog()
    directory = shutil.copytree(Path(desk.__file__).with_name("stored"), tmp_path / "journal")
    async with testing.start(desk.create_app(log), journal=directory) as system:
        (request,) = await system.requests(desk.Approval)
        await system.answer(request.id, desk.Decision(approved=True))
        await system.settle()
        assert await system.requests(desk.Approval) == []
        result = await (await system.get("refund")).result()
    assert (result.output.text, log.calls) == (request.message.key.split()[0], ["model"])
    assert log.last_messages[1].parts[0].content.data == desk.PICTURE.data
    *tool_results, picture_prompt = log.last_messages[2].parts
    assert [part.content for part in tool_results] == [{"count": 2}, "See it.", "Try another.", "Not found.", "paid"]
    assert picture_prompt.content[0].data == desk.PICTURE.data
