from worker_runtime.host.limits import cgroup_limits, host_memory


def test_cgroup_limits_count_at_every_level_and_cache_counts_as_free(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/host/path\n3:cpu:/\n0::/pod/container\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "900\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "200\n",
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 7\n",
        "sys/fs/cgroup/pod/memory.max": "500\n",
        "sys/fs/cgroup/pod/memory.current": "400\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 350\ninactive_file 50\n",
        "sys/fs/cgroup/pod/container/memory.max": "max\n",
        "sys/fs/cgroup/pod/container/memory.current": "10\n",
        "sys/fs/cgroup/pod/container/memory.stat": "anon 10\n",
    }
    assert list(cgroup_limits(tmp_path)) == []
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_limits(tmp_path)) == [(900, 707), (500, 150)]
    assert host_memory(tmp_path) == (500, 150)
