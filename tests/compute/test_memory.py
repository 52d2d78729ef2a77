import pytest

from covary.compute.memory import iter_cgroup_free_bytes

V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
V2 = "memory.max", "memory.current", "inactive_file"


@pytest.mark.parametrize(
    ("membership", "limited_group", "file_names"),
    [
        ("0::/", "", V2),
        ("0::/slurm/job_7/step_0", "slurm/job_7", V2),
        ("5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/", "memory", V1),
        ("4:memory:/slurm/uid_1/job_7/step_0", "memory/slurm/uid_1/job_7", V1),
    ],
    ids=["container v2", "slurm v2", "container v1", "slurm v1"],
)
def test_free_memory_is_the_limit_minus_unreclaimable_usage(
    membership, limited_group, file_names, tmp_path
):
    directory = tmp_path / "sys/fs/cgroup" / limited_group
    (directory / "step_0").mkdir(parents=True)
    (directory / "step_0/memory.max").write_text("max\n")
    (directory / file_names[0]).write_text("1000\n")
    (directory / file_names[1]).write_text("700\n")
    (directory / "memory.stat").write_text(f"anon 600\n{file_names[2]} 50\n")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    assert list(iter_cgroup_free_bytes(tmp_path)) == [350]


def test_a_system_without_cgroups_has_no_limit(tmp_path):
    assert not list(iter_cgroup_free_bytes(tmp_path))
