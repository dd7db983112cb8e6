"""Complete programs, run as users run them."""

from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import filter_stderr, run_script

README_PROGRAM = (REPOSITORY_ROOT / "README.md").read_text().partition("```python\n")[2].partition("```")[0]

NOTEBOOK_PROGRAM = """
import asyncio, logging, signal, sys
import ray
from raybus import Agent, App, Message, RunFailed, on
from raybus.cluster.bootstrap.local_head import disable_dashboard_agent

class Question(Message):
    text: str

class Printer(Agent):
    @on
    async def answer(self, question: Question) -> None:
        print("printed", question.text)
        print("warned", question.text, file=sys.stderr)
        logging.getLogger("user").info("logged %s", question.text)
        print("half a line", end="")
        raise LookupError(f"no {question.text} here")

@ray.remote(num_cpus=0)
class UserActor:
    def ping(self):
        return "still here"

def get_settings():
    return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT), ray.get_runtime_context().get_job_id()

async def run_cell():
    settings_before = get_settings()
    try:
        App("printer", Printer).run(Question(text="tea"))
    except RunFailed as error:
        print("\\ncaught", error)
    assert get_settings() == settings_before

logging.basicConfig(format="%(name)s says %(message)s")
logging.getLogger("user").setLevel("INFO")
disable_dashboard_agent()  # On a loaded machine, it misses the raylet's fixed startup timeout.
ray.init(address="local", include_dashboard=False)
user_actor = UserActor.options(name="user").remote()
asyncio.run(run_cell())
print(ray.get(user_actor.ping.remote()), [actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)])
"""

RAW_OUTPUT_PROGRAM = """
import ctypes, subprocess
from raybus import Agent, App, Message, on

class Question(Message): ...

class RawWriter(Agent):
    @on
    async def answer(self, question: Question) -> None:
        subprocess.run("echo from a child; echo to its stderr >&2", shell=True, check=True)
        large_line = b"x" * 2**21 + b"\\n"
        ctypes.PyDLL(None).write(1, large_line, len(large_line))  # With the GIL held.
        ctypes.CDLL(None).printf(b"buffered by C")

App("raw_output", RawWriter).run(Question())
"""

FAILING_START_PROGRAM = """
from raybus import Agent, App, Message, on

class Question(Message): ...

class DatabaseAgent(Agent):
    async def start(self) -> None:
        raise ConnectionError("the database is down")

    @on
    async def answer(self, question: Question) -> None: ...

App("failing_start", DatabaseAgent, max_restarts=2).run(Question())
"""


def run_program(directory, source, **env):
    (directory / "program.py").write_text(source)
    return run_script("program.py", cwd=directory, env=env)


def test_readme_program_runs_from_installed_wheel_and_prints_only_its_output(tmp_path):
    build_process = run_script("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=REPOSITORY_ROOT)
    assert build_process.returncode == 0, build_process.stderr
    site_directory = tmp_path / "site"
    install_process = run_script(
        "-m", "pip", "install", "--no-deps", "--no-index", "--target", site_directory, *tmp_path.glob("*.whl")
    )
    assert install_process.returncode == 0, install_process.stderr
    import_process = run_program(
        tmp_path, "import raybus.actors; print(raybus.actors.__file__)", PYTHONPATH=site_directory
    )
    assert import_process.stdout.startswith(str(site_directory))

    process = run_program(tmp_path, README_PROGRAM, PYTHONPATH=site_directory, RAY_ADDRESS="local", RAYBUS_JOURNAL=None)
    expected_output = "text='success (no tool calls)'\n"
    assert (process.returncode, process.stdout, filter_stderr(process.stderr)) == (0, expected_output, "")


def test_app_run_in_running_loop_on_user_ray_forwards_output_and_leaves_ray_unchanged(tmp_path):
    process = run_program(tmp_path, NOTEBOOK_PROGRAM, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0)
    assert process.returncode == 0, process.stderr
    output_before_error, error_output = process.stdout.split("caught")
    assert "printed tea\nhalf a line" in output_before_error
    assert 'raise LookupError(f"no {question.text} here")\nLookupError: no tea here' in error_output
    assert "still here ['user']" in error_output
    assert "warned tea\nuser says logged tea\n" in process.stderr
    assert "LookupError: no tea here" in process.stderr


def test_output_written_directly_to_file_descriptors_is_forwarded(ray_address, tmp_path):
    process = run_program(tmp_path, RAW_OUTPUT_PROGRAM, RAY_ADDRESS=ray_address)
    assert (process.returncode, filter_stderr(process.stderr)) == (0, "to its stderr\n")
    assert process.stdout.replace("x" * 2**21, "large line") == "from a child\nlarge line\nbuffered by C"


def test_persistent_start_failure_prints_exception_and_exits_with_error(ray_address, tmp_path):
    process = run_program(tmp_path, FAILING_START_PROGRAM, RAY_ADDRESS=ray_address)
    assert process.returncode == 1
    final_error = process.stderr[process.stderr.index("SystemStopped: The app 'failing_start' could not start.") :]
    assert 'raise ConnectionError("the database is down")\nConnectionError: the database is down' in final_error
