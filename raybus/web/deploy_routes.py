"""The gateway's deploy operations. They load the app's own file again, so a request never supplies code or a path."""

import asyncio
import sys
from asyncio.subprocess import DEVNULL, PIPE

from fastapi import HTTPException, Request, Response

from raybus.client.deploy_check import DeployCheck
from raybus.web.responses import describe_error_responses
from raybus.web.routes import create_router

router = create_router()


async def _run_deploy_command(request: Request, *options: str) -> bytes:
    """Return the output of `raybus deploy`. A new process imports the files as they are on disk now."""
    if not (arguments := request.app.state.deploy_arguments):
        raise HTTPException(409, "This gateway has no file to deploy. Start it with `raybus serve FILE`.")
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "raybus", "deploy", *options, *arguments, stdin=DEVNULL, stdout=PIPE, stderr=PIPE
    )
    output, error_output = await asyncio.shield(process.communicate())
    if process.returncode and not output:
        raise HTTPException(409, error_output.decode(errors="replace").strip())
    return output


@router.post("/deploy/check", response_model=DeployCheck, responses=describe_error_responses(409))
async def check_deploy(request: Request) -> Response:
    """List what the served file, as it is on disk now, could not load or handle."""
    return Response(await _run_deploy_command(request, "--check", "--json"), media_type="application/json")


@router.post("/deploy", status_code=204, responses=describe_error_responses(409))
async def deploy_app(request: Request, force: bool = False) -> None:
    """Deploy the served file as it is on disk now. After a 409, the app is unchanged."""
    await _run_deploy_command(request, *["--force"] * force)
