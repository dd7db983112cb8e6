"""Jobs, clients and faults on three hosts that share no files with each other or with the job's sources."""

import contextlib
import itertools
import json
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.namespace_cluster import Host, NamespaceCluster, is_supported
from tests.support.paths import REPOSITORY_ROOT
from tests.support.polling import wait_until
from tests.support.preconditions import skip_unless
from tests.support.servers import RedisServer

pytestmark = pytest.mark.timeout(400)

JOB_DIRECTORY = REPOSITORY_ROOT / "tests" / "integration" / "cluster_job"
EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples" / "cluster"
WAIT_TIMEOUT_SECONDS = 120
MAX_DETECTION_SECONDS = 10
ACTOR_PROCESS_TITLE = "ray::WorkerActor"
_job_numbers = itertools.count()


@pytest.fixture(scope="module")
def cluster():
    skip_unless(is_supported(), "needs root, iproute2 and Linux namespaces")
    with NamespaceCluster(hidden_directories=[JOB_DIRECTORY.parent, REPOSITORY_ROOT / "examples"]) as cluster:
        # With the default threshold, Ray may mark a host as dead during a partition.
        cluster.add_host(environment={"RAY_health_check_failure_threshold": "30"}, use_fork_server=True)
        cluster.add_host(resources={"probe_device": 1}, use_fork_server=True)
        cluster.add_host()  # This host starts its workers as a real node does.
        yield cluster


async def wait_for_cluster(condition):
    await wait_until(condition, WAIT_TIMEOUT_SECONDS)


def submit_job(cluster, working_directory, *arguments):
    return cluster.client_host.run(
        "ray", "job", "submit", "--working-dir", working_directory, "--", "python", *arguments
    )


async def wait_until_no_actors(cluster):
    await wait_until(
        lambda: not any(host.find_processes(ACTOR_PROCESS_TITLE) for host in cluster.live_hosts), timeout=30
    )


class ServingJob:
    """The app of `cluster_job/serve.py` as a Ray job, and a client that stays connected to it from `host`."""

    def __init__(self, cluster, host, *arguments):
        self._cluster, self._host, self._arguments = cluster, host, arguments
        self.generation = 0

    def start(self):
        self.generation += 1
        self._submission_id = f"job-{next(_job_numbers)}"
        log_path = self._cluster.client_host.directory / self._submission_id
        options = ("--submission-id", self._submission_id, "--working-dir", JOB_DIRECTORY)
        with log_path.open("w") as output:
            self.submit_process = self._cluster.client_host.spawn(
                *("ray", "job", "submit", *options, "--", "python", "serve.py", self.generation, *self._arguments),
                stdout=output,
                stderr=output,
            )
        self.read_log = log_path.read_text
        deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
        while "The app is running." not in self.read_log():
            assert self.submit_process.poll() is None and time.monotonic() < deadline, self.read_log()
            time.sleep(0.1)

    def stop(self):
        self._cluster.client_host.check_output("ray", "job", "stop", self._submission_id)

    def kill(self):
        for driver in self._cluster.head.find_processes("python serve.py"):
            if driver.name().startswith("python"):
                driver.kill()

    def __enter__(self):
        self.start()
        shutil.copy(JOB_DIRECTORY / "remote_client.py", self._host.directory)
        self._client_process = self._host.spawn(
            "python", "remote_client.py", stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        return self

    def __exit__(self, *_):
        print(self.read_log())
        self.kill()
        self.submit_process.kill()
        self.submit_process.wait()
        self._client_process.communicate(timeout=WAIT_TIMEOUT_SECONDS)

    def call(self, *call_arguments):
        """Call a method of the remote client and return its result. Raises `RuntimeError` if the method raised."""
        print(json.dumps(call_arguments), file=self._client_process.stdin, flush=True)
        response = json.loads(self._client_process.stdout.readline())
        if "error" in response:
            raise RuntimeError(response["error"])
        return response["result"]

    def run_event(self, topic, **payload):
        return self.call("get_output", self.call("publish", topic, payload))

    async def wait_for_progress(self):
        """Wait until four more runs of each kind have ended."""

        def count_ended_runs():
            stats = self.call("get_load_stats")
            return [sum(stats[kind].values()) for kind in ("parcels", "bounces", "hangs")]

        counts_before = count_ended_runs()
        await wait_for_cluster(
            lambda: all(
                count >= count_before + 4 for count, count_before in zip(count_ended_runs(), counts_before, strict=True)
            )
        )

    @contextlib.asynccontextmanager
    async def apply_load(self, expected_steps=("2 steps",)):
        """Publish continuously during the block, then assert that each turn committed once and each limit was exact."""
        self.call("start_load")
        await self.wait_for_progress()
        yield
        await self.wait_for_progress()
        stats = self.call("finish_load")
        assert stats["mismatches"] == []
        assert set(stats["parcels"]) == set(expected_steps)
        assert list(stats["bounces"]) == ["['hops'] after 10"]
        assert list(stats["hangs"]) == ["['timeout'] after 1"]
        assert stats["open"] == 0

    async def check_host_failover(self, host, inject_fault, child_names):
        """Call `inject_fault(host)`, and assert that a process of each of `child_names` restarts on another host."""
        restart_count = len(self.call("get_restarts"))
        nodes_before = set(self.call("get_node_ids", "sorter"))
        fault_time = time.time()
        assert len(nodes_before) == 3
        inject_fault(host)
        await wait_for_cluster(
            lambda: (
                {restart["child"].split("[")[0] for restart in self.call("get_restarts")[restart_count:]} >= child_names
            )
        )
        for restart in self.call("get_restarts")[restart_count:]:
            assert restart["time"] - fault_time < MAX_DETECTION_SECONDS, restart
            assert "node" in restart["cause"] and not restart["counted"], restart
        await wait_for_cluster(lambda: len(self.call("get_node_ids", "sorter")) == 3)
        assert len(set(self.call("get_node_ids", "sorter")) & nodes_before) == 2


class TestScriptsThatExit:
    @pytest.fixture(scope="class")
    @staticmethod
    def processes(cluster):
        """The completed processes by name. They run two at a time, since each mostly waits for Ray."""
        head = cluster.head
        shutil.copy(EXAMPLE_DIRECTORY / "job.py", head.directory)
        shutil.copytree(JOB_DIRECTORY, head.directory / "sources")
        # The examples run in sequence, because both lock the same default journal.
        with ThreadPoolExecutor(1) as examples, ThreadPoolExecutor(1) as failing_scripts:
            futures = {
                "example job": examples.submit(submit_job, cluster, EXAMPLE_DIRECTORY, "job.py"),
                "example file": examples.submit(head.run, "python", "job.py"),
                "handler error": failing_scripts.submit(submit_job, cluster, JOB_DIRECTORY, "failing_job.py", "error"),
                "missing module": failing_scripts.submit(head.run, "python", "sources/failing_job.py", "module"),
            }
        return {name: future.result() for name, future in futures.items()}

    @pytest.mark.parametrize("name", ["example job", "example file"])
    def test_the_example_runs_with_agents_on_every_host(self, cluster, processes, name):
        assert cluster.head.run("test", "-e", EXAMPLE_DIRECTORY / "job.py").returncode == 1
        process = processes[name]
        assert process.returncode == 0, process.stdout
        assert re.findall(r"(\w+) read \d+ pages", process.stdout) == [host.name for host in cluster.live_hosts]
        assert "7260 words in all" in process.stdout

    @pytest.mark.parametrize(
        ("name", "expected_pattern"),
        [
            ("handler error", "RuntimeError: handler failed"),
            ("missing module", r"needs the module 'job_agents', which the node at 10\.77\.0\.[23] lacks"),
        ],
    )
    def test_failing_script_exits_with_error_and_prints_cause(self, processes, name, expected_pattern):
        process = processes[name]
        assert process.returncode == 1 and re.search(expected_pattern, process.stdout), process.stdout

    async def test_no_actor_outlives_its_script(self, cluster, processes):
        await wait_until_no_actors(cluster)


class TestDirectoryJournal:
    @pytest.fixture(scope="class")
    @staticmethod
    def job(cluster):
        # The journal path is relative, as in a script that was developed locally.
        with ServingJob(cluster, cluster.live_hosts[1], 1, "journal") as job:
            yield job

    def test_agent_options_are_passed_to_ray(self, job):
        host_info = job.run_event("probe")
        assert (host_info["host"], host_info["color"]) == ("host2", "teal")
        assert (host_info["resources"]["CPU"], host_info["resources"]["probe_device"]) == (0.25, 1)

    def test_invalid_event_from_client_without_classes_is_rejected_and_not_stored(self, job):
        run_count_before = job.call("count_runs")
        with pytest.raises(RuntimeError, match="number"):
            job.call("publish", "parcel", {"number": "many"})
        assert job.call("count_runs") == run_count_before

    @pytest.mark.parametrize("stop_method", ["stop", "kill"])
    async def test_next_job_finishes_open_runs_and_client_stays_connected(self, cluster, job, stop_method):
        runs = [job.call("publish", "block", {"until_generation": job.generation + 1}) for _ in range(6)]
        await wait_for_cluster(lambda: job.call("count_busy_turns") == len(runs))
        getattr(job, stop_method)()
        assert (job.submit_process.wait(WAIT_TIMEOUT_SECONDS) != 0) == (stop_method == "kill"), job.read_log()
        assert stop_method == "kill" or "Traceback" not in job.read_log(), job.read_log()
        await wait_until_no_actors(cluster)
        assert list(cluster.head.directory.glob(".local/share/raybus/.jobs/cluster_job/journal/*.db"))
        job.start()
        assert [job.call("get_output", run)["generation"] for run in runs] == [job.generation] * len(runs)

    async def test_replicas_scale_with_backlog_up_to_maximum(self, job):
        job.call("scale", "scaling_worker", [1, 3])
        assert len(job.call("get_node_ids", "scaling_worker")) == 1
        task_count = 0
        while len(job.call("get_node_ids", "scaling_worker")) < 3:
            assert (task_count := task_count + 60) < 1200
            job.call("start_tasks", 60)
            assert job.call("finish_tasks") == {"done": 60}
        assert len(set(job.call("get_node_ids", "scaling_worker"))) == 3
        job.call("scale", "scaling_worker", [1, 1])

    async def test_adding_removing_and_scaling_under_load_lose_nothing(self, job):
        async with job.apply_load(expected_steps=("2 steps", "3 steps")):
            job.call("add_extra_agent", {})
            await wait_for_cluster(lambda: "3 steps" in job.call("get_load_stats")["parcels"])
            job.call("scale", "sorter", [1, 1])
            assert len(job.call("get_node_ids", "sorter")) == 1
            job.call("scale", "sorter", [3, 3])
            job.call("remove", "extra_agent")
            assert job.call("get_node_ids", "extra_agent") == []
        assert job.call("get_restarts") == []

    async def test_a_killed_host_loses_no_run(self, cluster, job):
        async with job.apply_load():
            await job.check_host_failover(cluster.live_hosts[2], Host.kill, {"sorter"})

    async def test_agent_waits_for_requested_node_on_autoscaling_cluster(self, cluster, job):
        with pytest.raises(RuntimeError, match="needs 1 accelerator, which no node"):
            job.call("add_extra_agent", {"resources": {"accelerator": 1}})
        cluster.add_host(environment={"RAY_NODE_TYPE_NAME": "workers"}, use_fork_server=True)
        job.call("start_adding_extra_agent", {"resources": {"accelerator": 1}})
        await wait_for_cluster(
            lambda: "needs 1 accelerator" in job.read_log() and "Waiting for the autoscaler" in job.read_log()
        )
        await wait_for_cluster(
            lambda: re.search(r"'accelerator': 1.*pending", cluster.head.check_output("ray", "status"))
        )
        cluster.add_host(resources={"accelerator": 1}, use_fork_server=True)
        job.call("finish_adding_extra_agent")
        job.call("remove", "extra_agent")

    async def test_replicas_leave_a_draining_node_and_none_is_placed_there(self, cluster, job):
        drained_host = cluster.live_hosts[2]
        node_id, replica_count = drained_host.get_node_id(), len(cluster.live_hosts)
        job.call("scale", "sorter", [replica_count + 1, replica_count + 1])
        assert node_id in job.call("get_node_ids", "sorter")
        restarts_before = job.call("get_restarts")
        async with job.apply_load():
            cluster.drain_node(node_id)
            job.call("scale", "scaling_worker", [replica_count, replica_count])
            await wait_for_cluster(lambda: not drained_host.find_processes(ACTOR_PROCESS_TITLE))
        assert len(job.call("get_node_ids", "sorter")) == replica_count + 1
        assert len(job.call("get_node_ids", "scaling_worker")) == replica_count
        assert job.call("get_restarts") == restarts_before
        drained_host.kill()


class TestRedisJournal:
    @pytest.fixture(scope="class")
    @staticmethod
    def job(cluster):
        while len(cluster.live_hosts) < 3:
            cluster.add_host(use_fork_server=True)
        for host in cluster.live_hosts[3:]:
            host.kill()
        client_host = cluster.client_host
        server = RedisServer(client_host.directory / "redis")
        options = ("--bind", client_host.ip, "--protected-mode", "no", "--appendonly", "yes", "--save", "")
        with client_host.spawn(server.executable, *options, stdout=subprocess.PIPE) as redis:
            try:
                assert any(server.ready_message in line for line in redis.stdout)
                with ServingJob(cluster, cluster.head, 3, f"redis://{client_host.ip}:6379") as job:
                    yield job
            finally:
                client_host.check_output("redis-cli", "-h", client_host.ip, "shutdown", "nosave", "now")

    async def test_broker_host_is_partitioned_and_reconnected_then_another_is_killed(self, cluster, job):
        _, partitioned_host, killed_host = cluster.live_hosts
        assert len(set(job.call("get_node_ids", "broker"))) == 3
        async with job.apply_load():
            assert partitioned_host.find_processes(ACTOR_PROCESS_TITLE)
            await job.check_host_failover(partitioned_host, cluster.disconnect_host, {"sorter", "broker"})
            await job.wait_for_progress()
            await wait_until(lambda: not partitioned_host.find_processes(ACTOR_PROCESS_TITLE), MAX_DETECTION_SECONDS)
            cluster.reconnect_host(partitioned_host)
            # Only this host has the resource that the prober requires.
            assert job.run_event("probe")["host"] == partitioned_host.name
            job.call("scale", "sorter", [1, 1])
            job.call("scale", "sorter", [3, 3])
            await job.check_host_failover(killed_host, Host.kill, {"sorter", "broker"})
