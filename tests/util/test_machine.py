import os
import sys

import pytest

from ortkit._util import machine as _machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lays out /proc and /sys for a machine with 16 logical CPUs."""
    monkeypatch.setattr(_machine, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))

    def lay_out(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return lay_out


@pytest.mark.parametrize(
    ("own", "parent", "cores"),
    [
        ("max 100000", "max 100000", 16),
        ("250000 100000", "max 100000", 2),
        ("800000 100000", "400000 100000", 4),
        ("10000 100000", "max 100000", 1),
        ("9900000 100000", "", 16),
    ],
)
def test_cgroup_v2_quota(machine, own, parent, cores):
    machine(
        {
            "proc/self/cgroup": "0::/pod/app\n",
            "sys/fs/cgroup/pod/app/cpu.max": own,
            "sys/fs/cgroup/pod/cpu.max": parent,
        }
    )
    assert _machine.usable_cores() == cores


@pytest.mark.parametrize(("quota", "cores"), [("300000", 3), ("-1", 16)])
def test_cgroup_v1_in_a_container_that_sees_only_its_own_group(machine, quota, cores):
    machine(
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": quota,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1073741824",
        }
    )
    assert (_machine.usable_cores(), _machine.memory_limit()) == (cores, 2**30)


def test_hyper_threads_count_once(machine):
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    machine({topology.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)})
    assert (_machine.usable_cores(), _machine.memory_limit()) == (8, None)


def mount(root, place, system):
    return f"35 26 0:30 {root} {place} rw,nosuid shared:9 - {system}\n"


@pytest.mark.parametrize(
    ("group", "mounts", "folder"),
    [
        ("cpuacct,cpu:/app", "", "sys/fs/cgroup/cpu,cpuacct/app"),
        ("cpu:/my app: 1", "", "sys/fs/cgroup/cpu/my app: 1"),
        (
            "cpuacct,cpu:/app",
            mount("/", "/sys/fs/cgroup/cpuset", "cgroup cgroup rw,cpuset")
            + mount("/", "/sys/fs/cgroup/cpu,cpuacct", "cgroup cgroup rw,cpuacct,cpu"),
            "sys/fs/cgroup/cpu,cpuacct/app",
        ),
        (
            "cpu:/my pod/app",
            mount(r"/my\040pod", r"/control\040groups", "cgroup none rw,cpu"),
            "control groups/app",
        ),
    ],
)
def test_cgroup_v1_wherever_it_is_mounted(machine, group, mounts, folder):
    machine(
        {
            "proc/self/cgroup": f"5:cpuset:/\n3:{group}\n",
            "proc/self/mountinfo": mount("/", "/", "ext4 /dev/vda rw") + mounts,
            f"{folder}/cpu.cfs_quota_us": "300000",
            f"{folder}/cpu.cfs_period_us": "100000",
        }
    )
    assert _machine.cpu_quota() == 3


@pytest.mark.parametrize(
    ("most", "high", "limit"), [("max", "500", 500), ("400", "500", 400), ("max", "max", None)]
)
def test_cgroup_v2_memory_beside_v1_and_with_a_space(machine, most, high, limit):
    machine(
        {
            "proc/self/cgroup": "1:name=systemd:/\n0::/my app\n",
            "proc/self/mountinfo": mount("/", "/sys/fs/cgroup/unified", "cgroup2 cgroup2 rw"),
            "sys/fs/cgroup/unified/my app/memory.max": most,
            "sys/fs/cgroup/unified/my app/memory.high": high,
        }
    )
    assert _machine.memory_limit() == limit
