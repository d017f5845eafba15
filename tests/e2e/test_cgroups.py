"""The defaults of --memory-limit and --threads, under cgroup files that the test writes."""

import subprocess

import pytest

GIB = 1 << 30
UNLIMITED_V1 = str((1 << 63) - 4096)

# /proc/self/cgroup, and the files under /sys/fs/cgroup. Each allows 1 GiB and one CPU.
LAYOUTS = {
    "v2": (
        "0::/slice/job\n",
        {
            "slice/memory.max": GIB,
            "slice/job/memory.max": "max",
            "slice/job/cpu.max": "50000 100000",
        },
    ),
    "v1 under Slurm": (
        "7:cpuacct,cpu:/slurm/job_7/step_0\n4:memory:/slurm/job_7/step_0\n1:name=systemd:/\n0::/\n",
        {
            "memory/memory.limit_in_bytes": UNLIMITED_V1,
            "memory/slurm/job_7/memory.limit_in_bytes": GIB,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": UNLIMITED_V1,
            "memory/slurm/job_8/memory.limit_in_bytes": GIB // 4,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/slurm/job_7/step_0/cpu.cfs_quota_us": 100000,
            "cpu/slurm/job_7/step_0/cpu.cfs_period_us": 100000,
        },
    ),
    "v1 in a container": (
        "4:memory:/docker/a:b\n3:cpu,cpuacct:/docker/a:b\n",
        {
            "memory/memory.limit_in_bytes": GIB,
            "cpu,cpuacct/cpu.cfs_quota_us": 20000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_defaults_follow_the_tightest_cgroup(start_server, connect, tmp_path, layout):
    membership, files = LAYOUTS[layout]
    (tmp_path / "cgroup").write_text(membership)
    for name, value in files.items():
        path = tmp_path / "fs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")
    script = (
        'mount --bind "$0/cgroup" /proc/$$/cgroup; mount --bind "$0/fs" /sys/fs/cgroup; exec "$@"'
    )
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, tmp_path]
    if (probe := subprocess.run([*prefix, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"mount namespaces are not permitted here: {probe.stderr}")

    info = connect(start_server("--device=cpu", prefix=prefix).tcp).info()
    assert (info.limits.memory_limit_bytes, info.threads) == (GIB // 2, 1)
