"""The scripts of examples/slurm under a real Slurm, on loopback in private namespaces."""

import os
import secrets
import socket
from pathlib import Path

import pandas as pd
import pytest

from orchestrator.config import machine
from orchestrator.config.settings import ResourceSettings
from tests.sandbox import BIN_DIRECTORY, open_sandbox, wait_until

pytestmark = pytest.mark.multiprocess

EXAMPLES = Path(__file__).parents[1] / "examples/slurm"
SMALL_JOB = ["--gres=none", "--cpus-per-task=1", "--mem=2500M"]
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=6000
PartitionName=test Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm():
    with open_sandbox("munged", "slurmctld", "slurmd") as sandbox:
        directory = sandbox.directory
        directory.chmod(0o755)
        (directory / "munge.key").write_bytes(secrets.token_bytes(64))
        (directory / "munge.key").chmod(0o600)
        host = socket.gethostname().partition(".")[0]
        (directory / "slurm.conf").write_text(CONFIGURATION.format(host=host, directory=directory))
        sandbox.environment |= {
            "SLURM_CONF": str(directory / "slurm.conf"),
            "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}",
            "SBATCH_OUTPUT": str(directory / "job-%j.log"),
        }
        # Slurm resolves addresses with AI_ADDRCONFIG, which needs an address besides 127.0.0.1.
        sandbox.run_command("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        files = [
            f"--{name}={directory}/munge.{name.removesuffix('-file')}"
            for name in ("socket", "key-file", "pid-file", "seed-file")
        ]
        sandbox.start_server(
            "munged", "--foreground", "--force", *files, log_name="munged.log", ready_message="Created"
        )
        sandbox.start_process("slurmctld", "-D", log_name="slurmctld.log")
        sandbox.start_process("slurmd", "-D", log_name="slurmd.log")
        wait_until(lambda: "idle" in sandbox.run_command("sh", "-c", "sinfo || true"), 60)
        yield sandbox


def wait_for_jobs(slurm):
    """Returns the output of all jobs, once the queue is empty."""
    slurm.run_command("timeout", 800, "sh", "-c", 'while [ -n "$(squeue --noheader)" ]; do sleep 1; done')
    return "\n".join(file.read_text() for file in slurm.directory.glob("job-*.log"))


def test_one_node_job_saves_a_checkpoint_and_requeues_itself_at_the_time_limit(slurm, tmp_path):
    experiment = "{recipe: smoke, methods: pop, folds: 0, shots: 1, seeds: 0, base: {steps: 1500}}"
    (tmp_path / "experiment.yaml").write_text(experiment)
    arguments = [EXAMPLES / "one-node.sbatch", tmp_path / "experiment.yaml", tmp_path / "run", "--in-process"]
    job_id = slurm.run_command("sbatch", "--parsable", *SMALL_JOB, *arguments).split()[-1]
    wait_until(lambda: any(tmp_path.glob("run/tensorboard/base/*/events*")))
    slurm.run_command("scancel", "--batch", "--signal=USR1", job_id)  # As Slurm does before the time limit.
    wait_until(lambda: any(tmp_path.glob("run/base/*/checkpoint.step")))

    output = wait_for_jobs(slurm)
    assert "Stopped by SIGTERM" in output
    assert output.count("To do on 1 CPU core(s)") == 2, output
    assert "Restarts=1" in slurm.run_command("scontrol", "show", "job", job_id)
    assert len(pd.read_parquet(tmp_path / "run/trials.parquet")) == 1


def test_job_array_runs_two_rays_on_one_node_and_ends_in_one_table(slurm, tmp_path):
    (tmp_path / "experiment.yaml").write_text("{recipe: smoke, methods: pop, shots: 1, seeds: 0}")
    slurm.run_command(
        "bash", EXAMPLES / "folds.sh", tmp_path / "experiment.yaml", tmp_path / "run", "0,2", *SMALL_JOB
    )
    wait_until(lambda: slurm.run_command("squeue", "--noheader", "--states=RUNNING").count("\n") == 2, 60)
    output = wait_for_jobs(slurm)
    assert pd.read_parquet(tmp_path / "run/trials.parquet")["fold"].tolist() == [0, 2], output
    assert "folds 0, 2" in (tmp_path / "run/tables/table1.md").read_text()


def test_multi_node_job_refuses_nodes_that_other_jobs_may_share(slurm, tmp_path):
    script = (EXAMPLES / "multi-node.sbatch").read_text().replace("#SBATCH --exclusive\n", "")
    (tmp_path / "shared.sbatch").write_text(script)
    slurm.run_command(
        "sbatch", "--nodes=1", *SMALL_JOB, tmp_path / "shared.sbatch", "a.yaml", tmp_path / "run"
    )
    assert "Submit it with --exclusive" in wait_for_jobs(slurm)


@pytest.mark.parametrize(
    "variables, expected_memory",
    [({"SLURM_MEM_PER_NODE": "300"}, 300 * 2**20), ({"SLURM_MEM_PER_CPU": "200"}, 200 * 2**20)],
)
def test_machine_is_limited_to_the_allocation(monkeypatch, variables, expected_memory):
    for name, value in {"SLURM_JOB_ID": "1", "SLURM_CPUS_ON_NODE": "1", **variables}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine.shutil, "which", lambda program: program)
    monkeypatch.setattr("orchestrator.config.gpu_support.inspect_gpus", lambda: (2, True))
    detected = machine.detect_machine(ResourceSettings())
    assert (detected.cpus, detected.gpus, detected.memory) == (1, 0, expected_memory)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert machine.detect_machine(ResourceSettings()).gpus == 2
