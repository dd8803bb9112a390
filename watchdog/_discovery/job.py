"""Reads what the launcher says about this job."""

import contextlib
import os
import re
import sys
from pathlib import Path

# Kubeflow's pods and those of an indexed Job are named after the job.
_POD_SUFFIX = re.compile(r"-(?:(?:master|worker|launcher)(?:-\d+)?|\d+)(?:-[a-z0-9]{5})?$")
_HOSTS_FILE = "/etc/hosts"


def job_id() -> str:
    """Returns the job's name, or "". A scheduler's name goes first, because operators know it."""
    variables = os.environ
    is_in_pod = "KUBERNETES_SERVICE_HOST" in variables
    run = variables.get("TORCHELASTIC_RUN_ID", "none")
    return (
        variables.get("SLURM_JOB_ID")
        or (variables.get("JOB_NAME") if is_in_pod else "")
        or (run if run != "none" else "")
        or (_job_in_pods_name() if is_in_pod else "")
    )


def _job_in_pods_name() -> str:
    """Returns the job's name from the pod's host name, or "" if the pod uses its node's name."""
    with contextlib.suppress(OSError), open(_HOSTS_FILE, "rb") as hosts:
        if b"(host network)" in hosts.readline():  # The kubelet writes this heading.
            return ""
    name, is_member = _POD_SUFFIX.subn("", os.environ.get("HOSTNAME", ""))
    return name if is_member else ""


def speaks_for_job() -> bool:
    """Returns whether this process logs the messages that a job needs only once. That is rank 0, or
    a process that has no rank and is not torchrun."""
    is_torchrun = any(
        each.endswith(("torchrun", "torch.distributed.run")) for each in sys.orig_argv
    )
    return os.environ.get("RANK", "0") == "0" and not is_torchrun


def port_at_start() -> str | None:
    """Returns MASTER_PORT as the launcher gave it, even if the script has changed it since."""
    with contextlib.suppress(OSError):
        given = re.search(rb"(?:^|\0)MASTER_PORT=(\d+)\0", Path("/proc/self/environ").read_bytes())
        if given:
            return given[1].decode()
    return os.environ.get("MASTER_PORT")


def is_under_torchrun() -> bool:
    """Returns whether torchrun started this very process. A rank's children inherit its
    variables."""
    parent = Path(f"/proc/{os.getppid()}")
    with contextlib.suppress(OSError):
        is_python = (parent / "exe").samefile("/proc/self/exe")
        if is_python and b"TORCHELASTIC_RUN_ID=" in (parent / "environ").read_bytes():
            return False
    return "TORCHELASTIC_RUN_ID" in os.environ
