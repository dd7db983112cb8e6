"""Another process uses the data features of an app on Ray through `connect`."""

import asyncio
import json

from raybus import App
from tests.apps import case_registry
from tests.behaviour.test_forget import find_leaks
from tests.interfaces.test_debugging_interfaces import Balance, Deposit, Teller
from tests.support.processes import run_script


async def test_data_features_work_through_connect(ray_address, tmp_path):
    async with case_registry.build_app().start(tmp_path / "journal"):
        arguments = ("-m", case_registry.__name__, tmp_path / "backup")
        process = await asyncio.to_thread(run_script, *arguments, env={"RAY_ADDRESS": ray_address})
        assert process.returncode == 0, process.stderr
        assert find_leaks(tmp_path / "journal", [case_registry.SESSION, case_registry.SECRET]) == []
    await case_registry.check_backup(tmp_path / "backup")


async def test_run_is_forked_by_a_process_that_lacks_its_classes(ray_address, tmp_path):
    async def run_fork_command(message_json):
        arguments = ("-m", "raybus", "fork", "second", "--wait", "--app", "bank", "--address", ray_address)
        return await asyncio.to_thread(run_script, *arguments, "--message", message_json)

    async with App("bank", Teller, outputs=[Balance]).start(tmp_path) as system:
        for run_id in ("first", "second"):
            await system.run(Deposit(amount=5), "ada", run_id)
        rejected, accepted = await asyncio.gather(*map(run_fork_command, ['{"amount": "many"}', '{"amount": 30}']))
        assert (rejected.returncode, "amount" in rejected.stderr, len(await system.runs())) == (1, True, 3)
        result = json.loads(accepted.stdout)
        assert result["output"] == {"total": "35"}
        assert (await (await system.get(result["id"])).list_steps())[0].arguments["total"] == "5"
