"""Runs the first seeds of the simulation. `python -m tests.simulation FIRST COUNT` runs any others, or replays one."""

import re
import subprocess
import sys

import pytest

from tests.simulation import SEED_COUNT
from tests.simulation.result_checks import simulate
from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import spawn_script

REQUIRED_FEATURES = {
    "failure": "budget,crash,deadline,deadlock,error,expired,hops,in_doubt,join,loop,no_reply,overflow,size,spawns,"
    "steps,timeout,tokens,unrouted",
    "fault": "a torn batch,agent,broker,connection,connections,everything,record,slow links,slow syncs,stall,"
    "supervisor",
    "join": "in a loop,in an ask,list,missing,optional,pair,human,shared",
    "ask": "abandoned,nested",
    "batch": "one session,several sessions,stateful",
    "blob": "read",
    "caller": "stream,tenant and priority,the same id",
    "if_busy": "interrupted,rejected,the same id",
    "message": "delta",
    "observer": "RunEnded",
    "human": "a second answer,answered",
    "operator": "allow_divergence,rerun,result",
    "payment": "nested,rerun",
    "payment concurrency": "as_completed,gather,pool,sequence,task_group",
    "payment divergence": "argument,skip",
    "payment effect": "keyed step,once,request",
    "payment error": "effect,end,sibling,timeout",
    "payment identity": "argument,immutable capture,mutable capture,position",
    "payment prompt": "changing,recorded",
    "record": "Reopened,RunRetried,StepsUpdated",
    "retention": "purged",
    "shards": "1,2,3",
    "state": "cached,delta,snapshot",
    "status": "cancelled,degraded,done,failed,waiting",
    "attempt": "is_crash,is_failure,is_suspended",
    "turn": "gather,once,send_delayed,spawn,spend,step,throttle",
}


@pytest.mark.timeout(6 * SEED_COUNT)
def test_invariants_hold_under_faults_and_every_feature_is_covered():
    command = [sys.executable, "-Werror", "-m", "tests.simulation", "0", str(SEED_COUNT)]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert process.returncode == 0 and "Warning" not in process.stderr, process.stdout + process.stderr
    covered_features = set(re.findall(r"(?m)^ +\d+  (.*)", process.stdout))
    assert {
        f"{group}: {name}" for group, names in REQUIRED_FEATURES.items() for name in names.split(",")
    } <= covered_features


def test_seed_is_deterministic_across_processes():
    code = "from tests.simulation.result_checks import simulate; print(*(simulate(seed).digest for seed in range(8)))"
    with spawn_script("-c", code, env={"PYTHONHASHSEED": 1}) as process:
        digests = [simulate(seed).digest for seed in range(8)]
        output, errors = process.communicate()
    assert output.split() == digests, errors
