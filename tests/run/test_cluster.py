"""Real Ray clusters on loopback."""

import socket
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import MISBEHAVING, NET, QUICK, python, write

NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20, "num_cpus": 1}


@pytest.fixture
def start_cluster(monkeypatch, request, warm_server):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray to loopback
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")  # with it, Ray's client server sometimes dies as it forks
    from ray.cluster_utils import Cluster

    def start(**head):
        made = Cluster(initialize_head=True, head_node_args={**NODE, "include_dashboard": False, **head})
        request.addfinalizer(made.shutdown)
        return made

    return start


def test_files_travel_a_crash_is_a_crash_and_a_lost_nodes_case_runs_again(cli, start_cluster, tmp_path):
    made = start_cluster()
    second = made.add_node(**NODE)
    marks = tmp_path / "marks"
    marks.mkdir()
    write("nets/parts.py", NET)
    write(
        "nets/a.py",
        f"""
        import os, pathlib, time
        from parts import Net
        class A(Net):
            def __init__(self):
                super().__init__()
                assert not __file__.startswith({str(tmp_path)!r}), "this is the original, not the shipped copy"
                assert open("extra.txt").read() == "shipped"
                # Both nodes hold a case until one of them is gone.
                marks = pathlib.Path({str(marks)!r})
                (marks / f"{{type(self).__name__}} {{os.getpid()}}").touch()
                while not (marks / "go").exists():
                    time.sleep(0.1)
        class B(A): pass
        class Dies(A):
            how = "segfault"
        """,
    )
    write("bad.py", MISBEHAVING)
    Path("extra.txt").write_text("shipped")
    np.save("x.npy", np.random.rand(1, 3, 6, 8))

    def lose_a_node():
        deadline = time.monotonic() + 240
        while len(list(marks.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)
        made.remove_node(second, allow_graceful=False)
        (marks / "go").touch()

    saboteur = threading.Thread(target=lose_a_node)
    saboteur.start()
    run = cli(
        "run",
        "nets/a.py",
        "--target",
        "bad.py:Bad",
        "--input",
        "x.npy",
        "--ship",
        "extra.txt",
        "--keep",
        "--ray",
        made.address,
    )
    saboteur.join()
    assert [result["status"] for result in run.results] == ["pass", "pass", "crash"]
    assert len(list(marks.glob("* *"))) == 4
    assert Path(run.results[0]["artifact"]).is_relative_to(tmp_path)
    assert Path(run.results[0]["artifact"]).is_file()
    assert "Segmentation fault" in Path(run.results[2]["log"]).read_text()


def test_a_client_outside_the_cluster_neither_takes_nor_leaves_a_pass(cli, start_cluster):
    """Nothing tells it which packages the cluster has."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    start_cluster(ray_client_server_port=port)
    write("net.py", NET)
    command = ("run", "net.py", "--target", QUICK)
    assert [cli(*command).result["cached"] for _ in range(2)] == [False, True]
    run = python("-m", "converter_tests", *command, "--ray", f"ray://127.0.0.1:{port}")
    assert (run.status, run.result["cached"]) == (0, False)
    assert not cli(*command).result["cached"]


def test_a_case_that_the_memory_monitor_kills_is_not_retried_for_ever(start_cluster):
    cluster = start_cluster(_system_config={"memory_usage_threshold": 0.001})
    # The monitor looks only now and then, and a quick case could end before it does.
    write("net.py", NET, "import time", "Net.forward = lambda self, x: time.sleep(60)")
    run = python("-m", "converter_tests", "run", "net.py", "--target", QUICK, "--ray", cluster.address)
    assert (run.result["status"], "Ray lost the case 4 times" in run.result["message"]) == ("crash", True)
