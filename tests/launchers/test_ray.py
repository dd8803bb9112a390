"""Real Ray actors. Ray asks for a cloud's metadata as it starts, so it gets only loopback."""

import importlib.util
import json

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")

DRIVER = """
    import json, os, tempfile, time
    import ray, torch, torch.distributed as dist, watchdog

    @ray.remote(num_cpus=0, max_concurrency=int(os.environ["THREADS"]))
    class Worker:
        def join(self, rank, url):
            watchdog.enable()
            dist.init_process_group(os.environ["BACKEND"], url, rank=rank, world_size=3)
            self.device = f"cuda:{rank}" if os.environ["BACKEND"] == "nccl" else "cpu"
            self.reduce()
            watchdog.enable(timeout=2)
        def reduce(self, loops=False):
            while loops: time.sleep(0.01)
            dist.all_reduce(values := torch.ones(1, device=self.device))
            return values.item()
        def pid(self):
            return os.getpid()

    def outcome(call):
        try:
            return ray.get(call, timeout=60)
        except watchdog.HangError as error:
            return [error.report.cause, error.report.suspects, error.report.message]

    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=10**8,
             _node_ip_address="127.0.0.1", _temp_dir=tempfile.mkdtemp(dir="/tmp"))
    workers = [Worker.remote() for _ in range(3)]
    seen = {}
    for life, third in enumerate(["idle", "loops"]):
        url = f"file://{os.getcwd()}/store{life}"
        ray.get([each.join.remote(rank, url) for rank, each in enumerate(workers)])
        pids = ray.get([each.pid.remote() for each in workers])
        calls = [each.reduce.remote() for each in workers[:2]]
        calls += [workers[2].reduce.remote(True)] if third == "loops" else []
        seen[third] = [outcome(call) for call in calls]
        time.sleep(9)  # past the last resort
        seen[third + " again"] = outcome(workers[2].reduce.remote())
        assert ray.get([each.pid.remote() for each in workers]) == pids
        destroy = lambda _: dist.destroy_process_group()
        ray.get([each.__ray_call__.remote(destroy) for each in workers])
    print("SEEN", json.dumps(seen))
"""


@pytest.mark.parametrize("threads", ["1", "2"])
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.standin)])
def test_the_error_reaches_each_caller_and_every_actor_lives_on(shell, request, backend, threads):
    shell.environment = request.getfixturevalue(backend).environment() | shell.environment
    shell.environment.pop("CUDA_VISIBLE_DEVICES")
    shell.write("driver.py", DRIVER)
    code, log = shell.cut_off().python(
        "driver.py",
        BACKEND=backend,
        THREADS=threads,
        FAKE_DIR=str(shell.folder),
        FAKE_ABORT_RELEASES_PEERS="1",
        RAY_USAGE_STATS_ENABLED="0",
    )
    assert code == 0
    seen = json.loads(log.partition("SEEN ")[2].partition("\n")[0])
    idle, loops = seen["idle again"], seen["loops again"]
    assert (seen["idle"], seen["loops"]) == ([idle] * 2, [loops] * 3)
    assert idle[:2] == loops[:2] == ["stalled", [2]]
    assert "rank 2 is an idle actor" in idle[2]
    assert "while loops:" in loops[2]
