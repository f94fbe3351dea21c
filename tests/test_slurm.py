"""A real one-node Slurm on loopback, started for these tests."""

import getpass
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from helpers import assert_same_run, free_port, need, record, torchrun

NOISY = "experiment=noisy"
CONF = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
# A job's number decides the port where its ranks meet, so clusters side by side need their own.
FirstJobId={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
# cred_expire is also how long a requeued job is held back.
AuthInfo=socket={home}/munge.sock,cred_expire=5
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=8000
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=tests Nodes=ALL Default=YES MaxTime=INFINITE State=UP GraceTime=120
PartitionName=urgent Nodes=ALL MaxTime=INFINITE State=UP PriorityTier=2
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.strip()


def wait_for(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


@pytest.fixture
def slurm(monkeypatch):
    """Gives the number that the first job will get."""
    need("slurmctld", "slurmd", "munged", "sbatch")
    home = Path(tempfile.mkdtemp(prefix="slurm"))  # short, as a socket's path must be
    home.chmod(0o755)
    (home / "munge.key").write_bytes(os.urandom(128))
    (home / "munge.key").chmod(0o600)
    facts = {"host": socket.gethostname().split(".")[0], "user": getpass.getuser(), "home": home}
    ports = [free_port(), free_port()]
    (home / "slurm.conf").write_text(CONF.format(ports=ports, **facts))
    monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
    monkeypatch.setenv("PATH", os.environ["PATH"] + ":/usr/sbin")
    munge = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
    daemons = [subprocess.Popen(["munged", "-F", f"--socket={home}/munge.sock", *munge])]
    try:
        wait_for((home / "munge.sock").exists, 30)
        daemons += [
            subprocess.Popen(line.split()) for line in ("slurmctld -D", "slurmd -D -N node")
        ]
        wait_for(lambda: ask("sinfo", "-h", "-o", "%t") == "idle", 60)
        yield ports[0]
        ask("scancel", "--signal=KILL", "--partition=tests")
        wait_for(lambda: not ask("squeue", "-h"), 60)
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait(30)
        shutil.rmtree(home)


@pytest.fixture
def two_ranks(noisy):
    """The folder of an uninterrupted run on two processes."""
    torchrun(noisy, 2, NOISY, "hydra.run.dir=straight").wait()
    return noisy / "straight"


def interrupt(noisy, folder, *command):
    """Give a scheduler's command to a job that waits in mid-step for its signal."""
    wait_for((noisy / "reached").exists)
    ask(*command)
    wait_for(lambda: record(folder)["status"] == "finished" or not ask("squeue", "-h"))
    assert record(folder)["status"] == "finished", "the job left the queue"
    assert len(record(folder)["attempts"]) == 2


URGENT = ["sbatch", "--partition=urgent", "--ntasks=8", "--output=/dev/null", "--wrap=true"]
PAUSE = {"FAULT": "train:13:await_signal", "FAULT_ONCE": "1"}


def test_a_frozen_array_of_two_rank_jobs_requeues_at_its_time_limit(slurm, noisy, two_ranks):
    args = [NOISY, "seed=0,1", "launch=slurm", "hydra.launcher.tasks_per_node=2"]
    args += ["hydra.launcher.array_parallelism=1", "hydra.launcher.timeout_min=10"]
    run = noisy.start("train.py", "-m", "hydra.sweep.dir=s", *args, env=PAUSE)
    run.until((noisy / "s/source").exists)
    for name in ("faults.py", "utils/run/run.py", "configs/train.yaml"):
        noisy.write(name, "broken(")
    interrupt(noisy, noisy / "s/0", "scancel", "--signal=USR2", f"{slurm}_0")
    assert "Winner" in run.wait().out
    assert_same_run(two_ranks, noisy / "s/0")


def test_a_preempted_job_saves_and_continues(slurm, noisy, straight):
    run = noisy.start("train.py", "-m", "hydra.sweep.dir=s", NOISY, "launch=slurm", env=PAUSE)
    interrupt(noisy, noisy / "s/0", *URGENT)
    run.wait()
    assert record(noisy / "s/0")["attempts"][1]["start_step"] == 7
    assert_same_run(straight, noisy / "s/0")


def test_the_sbatch_example(slurm, noisy, two_ranks):
    noisy.run("--exec", "sbatch", "slurm.sbatch", NOISY, env=PAUSE)
    folder = noisy / f"outputs/slurm/{slurm}"
    interrupt(noisy, folder, "scancel", "--signal=USR1", str(slurm))
    assert_same_run(two_ranks, folder)


def test_a_taken_port_is_named_with_its_fix(project):
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        port = other_program.getsockname()[1]
        env = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "MASTER_PORT": str(port)}
        env |= {"SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NUM_TASKS": "2"}
        env |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
        refused = project.run("train.py", env=env, status=1)
    assert f"127.0.0.1:{port}" in refused.err
    assert "set MASTER_PORT" in refused.err
    assert "Traceback" not in refused.text


def test_a_task_of_an_array_requeues_only_itself(project):
    facts = "PreemptTime=2026 JobState=RUNNING Requeue=1"
    project.write("bin/scontrol", f'#!/bin/sh\necho {facts}; echo "$@" >&2').chmod(0o755)
    project.write("bin/srun", f"#!/bin/sh\nexit {128 + signal.SIGUSR1}").chmod(0o755)
    project.write("ask.py", "from utils.launch import slurm\nslurm.requeue_if_preempted()")
    env = {"PATH": f"bin:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    env |= {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}
    for command in (["ask.py"], ["--exec", "bash", "slurm.sbatch"]):
        assert "requeue 7_3\n" in project.run(*command, env=env, status=...).err


def test_halving_submits_an_array_for_each_round(slurm, noisy, straight):
    args = [NOISY, "optimizer.lr=0.03,0", "launch=[halving,slurm]", "hydra.sweeper.rounds=[0.5]"]
    assert "dropped at step 10" in noisy.run("train.py", "-m", "hydra.sweep.dir=s", *args).out
    assert_same_run(straight, noisy / "s/0")


def test_a_shell_for_several_tasks_is_one_process_until_it_calls_srun(slurm, project):
    code = "from utils.training import distributed\nprint('rank', distributed.get_rank())"
    project.write(
        "ranks.py", f"{code}\ndistributed.join()\nprint('of', distributed.get_world_size())"
    )
    lines = "python ranks.py; srun --overlap -n 2 python ranks.py"
    project.write("shell.sh", f"if [ $SLURM_PROCID = 0 ]; then {lines}; fi")
    shell = project.run("--exec", "script", "-qec", "srun -n 4 --pty sh shell.sh", "/dev/null")
    assert re.findall(r"of (\d)", shell.out) == ["1", "2", "2"]


def test_a_foreign_script_is_swept_on_two_ranks(slurm, project):
    script = """
        import sys, torch.distributed as dist
        dist.init_process_group("gloo")
        print(sys.argv[1:], dist.get_world_size())
    """
    project.write("main.py", script)
    ours = ["-m", "hydra.sweep.dir=s", "launch=slurm", "hydra.launcher.tasks_per_node=2"]
    project.runs("start", *ours, "main.py", "--lr", "1,2e-3")
    assert "| ['--lr', '2e-3'] 2" in (project / "s/1/train.log").read_text()
