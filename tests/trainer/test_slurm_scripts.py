"""The scripts in examples/slurm, when only the step's first process is signalled."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support import kills
from support.data import text_rows
from support.lab import IS_SWIFT_3, TESTS, free_port

SLURM = TESTS.parent / "examples" / "slurm"
# Slurm's side. The step is signalled once a file matches $READY, and nothing that it started is.
SRUN = """#!/bin/bash
set -m
"$@" & step=$!
until compgen -G "$READY" >/dev/null; do kill -0 $step 2>/dev/null || break; sleep 0.1; done
[ -z "$SIGNAL" ] || kill -s "$SIGNAL" -- "$GROUP$step"
wait $step
"""
SCONTROL = '#!/bin/bash\necho "scontrol $*"\n'
LAUNCHER = "import subprocess, sys; sys.exit(bool(subprocess.run(sys.argv[1:], start_new_session=True).returncode))"
RANK = """
import signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, signals := [signal.SIGTERM, signal.SIGUSR1])
open("ready", "w").close()
number = signal.sigtimedwait(signals, 20).si_signo
time.sleep(0.3)
print("saved after", number)
sys.exit(128 + number)
"""


def job(folder, command, ready, name="", group=False):
    """The command line that runs train.sbatch from the repository's root."""
    for program, text in (("srun", SRUN), ("scontrol", SCONTROL)):
        (folder / program).write_text(text)
        (folder / program).chmod(0o755)
    (folder / "examples").symlink_to(SLURM.parent)
    variables = [f"READY={ready}", f"SIGNAL={name}", f"GROUP={'-' * group}", "SLURM_JOB_ID=7"]
    return ["env", *variables, "bash", "-c", 'PATH=$PWD:$PATH exec bash "$@"', "-", SLURM / "train.sbatch", *command]


def finish(folder, command):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize(("name", "group"), [("TERM", False), ("USR1", False), ("USR1", True)])
def test_a_signal_reaches_a_rank_in_another_group_and_the_job_is_requeued_after_its_save(tmp_path, name, group):
    command = [sys.executable, "-S", "-c", LAUNCHER, sys.executable, "-S", "-c", RANK]
    done, number = finish(tmp_path, job(tmp_path, command, "ready", name, group)), signal.Signals[f"SIG{name}"]
    assert (done.returncode, done.stdout) == (128 + number, f"saved after {number:d}\nscontrol requeue 7\n")


@pytest.mark.parametrize("code", [0, 3])
def test_a_run_that_ends_by_itself_keeps_its_status_and_is_not_requeued(tmp_path, code):
    done = finish(tmp_path, job(tmp_path, ["sh", "-c", f"echo out >&2; exit {code}"], "never"))
    assert (done.returncode, done.stdout) == (code, "out\n")


def test_the_command_reads_its_input_and_ctrl_c_interrupts_it():
    program = "import time\ntry: print(input(), flush=True); time.sleep(20)\nexcept KeyboardInterrupt: exit(5)"
    with subprocess.Popen(
        ["bash", SLURM / "wait_for_ranks.sh", sys.executable, "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # pytest may run in the background
    ) as script:
        script.stdin.write(b"typed\n")
        assert script.stdout.readline() == b"typed\n"
        os.killpg(script.pid, signal.SIGINT)
        assert script.wait() == 5


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks"), [("TERM", 1), ("USR1", 2)])
def test_the_real_launchers_ranks_save_and_the_job_is_requeued(lab, name, ranks):
    config = lab.config(text_rows(13), ddp_backend="gloo", max_steps=2000, **kills.ARGUMENTS)
    config, settings = lab.switch_on(config, {"save_on_signal": True})
    command = ["swift", "sft", *["--config"] * IS_SWIFT_3] if lab.is_swift else ["llamafactory-cli", "train"]
    first_save = f"{config['output_dir']}/checkpoint-*/trainfeed_plan.json"
    torchrun = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": str(ranks), "ACCELERATE_TORCH_DEVICE": "cpu"}
    torchrun.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), GLOO_SOCKET_IFNAME="lo")
    command = job(lab.folder, [*command, lab.write(config)], first_save, name)
    run = lab.run(command, config["output_dir"], ranks, {**settings, **torchrun}, ok=False, real=True)
    assert run.code == 128 + signal.Signals[f"SIG{name}"]
    assert json.loads((run.output / "trainfeed" / "run.json").read_text())["status"] == "stopped"
    assert f"Stopped by SIG{name} after step {run.checkpoints[-1]} " in run.log
    assert run.log.endswith("scontrol requeue 7\n")
