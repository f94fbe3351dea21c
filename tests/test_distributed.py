"""Real torchrun on the CPU, with gloo."""

import json

import pytest
import torch

from helpers import assert_same_run, free_port, load, record, rows, torchrun

NOISY = "experiment=noisy"
# 1,010 examples leave 101 to validate; an epoch ends in a batch of 1; the test split has 3.
PLAIN = [NOISY, "model.plain=true", "data.size=1010", "holdout.test=0.002", "batch_size=181"]
PLAIN += ["epochs=1", "optimizer=sgd", "clip_norm=0.5"]


def only_run(project):
    (folder,) = project.root.glob("outputs/*/*")
    return folder


def assert_close(first, second):
    torch.testing.assert_close(load(first)["model"], load(second)["model"], rtol=0, atol=1e-5)
    for a, b in zip(rows(first), rows(second), strict=True):
        assert a.pop("split") == b.pop("split") and a == pytest.approx(b, rel=1e-5)


def test_any_number_of_processes_is_the_same_experiment(noisy):
    noisy.train("one", *PLAIN)
    for processes, parallel in ((2, "ddp"), (3, "fsdp")):
        args = [*PLAIN, f"parallel={parallel}", f"hydra.run.dir={parallel}"]
        output = torchrun(noisy, processes, *args).wait().out
        assert output.count("906 train, 101 val, 3 test") == output.count("results in") == 1
        assert_close(noisy / "one", noisy / parallel)
    scores = json.loads(noisy.run("eval.py", "fsdp", "--split", "val", "--json").out)
    assert record(noisy / "fsdp")["metrics"]["val"].items() <= scores.items()


def test_a_checkpoint_continues_on_any_layout(noisy):
    noisy.train("one", *PLAIN)
    noisy.train("run", *PLAIN, "compile=aot_eager", "stop_at_step=2", status=143)
    args = [*PLAIN, "hydra.run.dir=run", "parallel=fsdp", "stop_at_step=4"]
    assert "processes: 1 -> 3" in torchrun(noisy, 3, *args).wait(None).err
    assert "may not match a straight one" in noisy.runs("resume", "run", "--processes", "1").err
    assert_close(noisy / "one", noisy / "run")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_exact_resume_on_three_ranks(noisy, parallel):
    args = [NOISY, f"parallel={parallel}"]
    # Training then depends on a buffer that each rank updates in its own way.
    centre = "x = x + self.blocks[0][2].running_mean.mean()"
    noisy.edit("faults.py", "        for block in", f"        {centre}\n        for block in")
    env = {"FAULT": "train:13:SIGUSR1", "FAULT_RANK": "2"}
    torchrun(noisy, 3, *args, "hydra.run.dir=run", env=env).wait(None)
    assert (record(noisy / "run")["status"], load(noisy / "run")["step"]) == ("interrupted", 7)
    noisy.runs("resume", "run")
    assert "IDENTICAL" in noisy.runs("reproduce", "run").out  # against a straight run
    again = only_run(noisy)
    assert [attempt["processes"] for attempt in record(again)["attempts"]] == [3]
    assert_same_run(again, noisy / "run")


def test_a_restart_and_two_nodes_with_a_late_rank(noisy):
    noisy.at_import("import os, time\ntime.sleep(3 * (os.environ['RANK'] == '1'))")
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    agents = [torchrun(noisy, 1, NOISY, flags=[*flags, f"--node-rank={n}"]) for n in (0, 1)]
    assert "results in" not in agents[1].wait().out and "results in" in agents[0].wait().out
    nodes = only_run(noisy).rename(noisy / "nodes")
    assert "--nnodes=2 --nproc-per-node=1" in noisy.refuses("runs.py", "reproduce", "nodes")

    env = {"FAULT": "train:15:SIGKILL", "FAULT_RANK": "1", "FAULT_ONCE": "1"}
    torchrun(noisy, 2, NOISY, flags=["--standalone", "--max-restarts=1"], env=env).wait()
    assert len(record(only_run(noisy))["attempts"]) == 2
    assert_same_run(nodes, only_run(noisy))


def test_one_process_restarts_in_the_same_folder(noisy, straight):
    env = {"FAULT": "train:15:SIGKILL", "FAULT_ONCE": "1"}
    torchrun(noisy, 1, NOISY, flags=["--standalone", "--max-restarts=1"], env=env).wait()
    assert_same_run(straight, only_run(noisy))


def test_an_error_on_one_rank_ends_the_job(noisy):
    torchrun(noisy, 2, NOISY, env={"FAULT": "train:5:raise", "FAULT_RANK": "1"}).wait(None)
    assert "[rank 1] error: ZeroDivisionError" in (only_run(noisy) / "train.log").read_text()
    assert record(only_run(noisy))["status"] == "failed"
    assert "another rank failed" in record(only_run(noisy))["error"]


def test_a_sweep_is_refused(project):
    assert "launch=slurm" in torchrun(project, 2, "-m", "seed=0,1").wait(None).err
    assert not (project / "outputs").exists()


def test_meters_by_name_and_one_gradient_sync_a_step(project):
    project.write(
        "probe.py",
        """
        import torch
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
        from utils.training import distributed
        from utils.meters import MetricLogger
        from utils.training.parallel import parallelize, sync_on_last

        distributed.join()
        logger = MetricLogger()
        logger.update(**[{"a": 1, "b": 10}, {"c": 5, "b": 20, "a": 3}][distributed.get_rank()])
        logger.synchronize_between_processes()
        assert logger.averages() == {"a": 2, "b": 15, "c": 5} and logger.a.count == 2

        net, syncs = parallelize(torch.nn.Linear(1, 1), torch.device("cpu"), "ddp"), []
        net.register_comm_hook(None, lambda _, bucket: syncs.append(1) or allreduce_hook(_, bucket))
        for batch in sync_on_last(net, [torch.ones(1)] * 3):
            net(batch).backward()
        assert len(syncs) == 1
        distributed.leave()
        """,
    )
    torchrun(project, 2, script="probe.py").wait()
