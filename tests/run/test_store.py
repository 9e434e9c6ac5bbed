"""`ckpt_store`, against a real S3 server on loopback."""

import itertools
import os
import random
import shutil
from functools import partial
from unittest.mock import patch

import fsspec
import pytest

from finetune.errors import UserError
from finetune.run.store import Store
from tests.run.test_resume import after_step, assert_identical, steps_saved, stop_at
from tests.s3_server import FlakyProxy, Server, find_weed
from tests.test_utils import (
    assert_same_run,
    run_training,
    setup_mp_test_dist,
    spawn_for_all_world_sizes,
    tiny_args,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    weed = find_weed()
    if not weed:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("No S3 server: run .ci/install-seaweedfs")
    server = Server(weed, tmp_path_factory.mktemp("seaweedfs"))
    server.start()
    try:
        with patch.dict(os.environ, server.environment):
            fs = Store("s3://runs").fs
            fs.mkdir("runs")
            fs.pipe_file("runs/first", bytes(2**20))  # the server fails requests until it has made a volume
            yield server
    finally:
        server.stop()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run_training(tiny_args(tmp_path_factory.mktemp("unbroken")))


def test_a_new_machine_resumes_from_the_store(server, tmp_path, unbroken, caplog):
    url = "s3://runs/new-machine"
    settings, store = {"ckpt_store": url, "ckpt_freq": 1, "num_ckpt_keep": 2}, Store(url)
    stop_at(2, tiny_args(tmp_path / "first", settings))
    with pytest.raises(UserError, match="`seed` was 0"):
        run_training(tiny_args(tmp_path / "refused", settings, seed=1))
    with pytest.raises(UserError, match="two different runs"):
        run_training(tiny_args(shutil.copytree(unbroken, tmp_path / "other"), settings))

    store.fs.pipe_file(f"{store.place(2)}/state/__0_0.distcp", b"damaged")
    assert_identical(run_training(tiny_args(tmp_path / "second", settings)), unbroken)
    assert f"{store.place(2)} is damaged" in caplog.text and store.steps() == [2, 3]
    assert not store.fs.exists(f"{store.place(1)}/state/__0_0.distcp")

    assert_identical(run_training(tiny_args(tmp_path / "borrows", {"resume.path": store.place(2)})), unbroken)
    assert [path.name for path in (tmp_path / "borrows/checkpoints").iterdir()] == ["checkpoint_000003"]
    assert not any(b"test-secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_access_is_checked_before_training(server, tmp_path):
    with patch.dict(os.environ, AWS_SECRET_ACCESS_KEY="wrong"), pytest.raises(UserError, match="credentials"):
        run_training(tiny_args(tmp_path / "run", ckpt_store="s3://runs/denied"))
    with pytest.raises(UserError, match="in the environment") as refusal:
        run_training(tiny_args(tmp_path / "run", ckpt_store="s3://key:hush@runs/denied"))
    assert "hush" not in str(refusal.value) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "retries, attempts",
    [({}, 5), ({"mode": "adaptive"}, 5), ({"total_max_attempts": 2}, 2), ({"max_attempts": 2}, 3)],
)
def test_the_user_s_fsspec_settings_reach_the_client(server, monkeypatch, retries, attempts):
    config_kwargs = {"read_timeout": 77, "retries": dict(retries)}  # botocore writes to it
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": config_kwargs})
    config = Store("s3://runs/settings").fs.s3.meta.config
    assert config.read_timeout == 77
    assert config.retries["total_max_attempts"] == attempts
    assert (config.retries["mode"] == "adaptive") == ("mode" in retries)


def test_a_run_stops_when_its_store_is_taken_over_and_uploads_later(tmp_path):
    url = f"file://{tmp_path}/store"
    with after_step(1, Store(url).claim), pytest.raises(UserError, match="taken over"):
        run_training(tiny_args(tmp_path / "run", ckpt_store=url))
    assert Store(url).steps() == [] and steps_saved(tmp_path / "run") == [3]
    run_training(tiny_args(tmp_path / "run", ckpt_store=url))  # it has finished, and only uploads
    assert Store(url).steps() == [3]
    run_training(tiny_args(tmp_path / "run", ckpt_store=url, max_steps=4, num_ckpt_keep=1))
    assert os.listdir(tmp_path / "store/checkpoints") == ["checkpoint_000004"]


def _on_separate_disks(rank, world_size, filename, _, tmp_path, environment):
    os.environ.update(environment)
    setup_mp_test_dist(rank, world_size, filename)
    with pytest.raises(UserError, match="not shared by all machines"):
        run_training(tiny_args(tmp_path / f"no-store-{rank}"))
    settings = {"lora.enable": False, "ckpt_store": "s3://runs/separate"}
    stop_at(1, tiny_args(tmp_path / f"old-{rank}", settings))
    stop_at(2, tiny_args(tmp_path / f"old-{rank}", settings))  # each disk has only its own shards
    run_training(tiny_args(tmp_path / f"new-{rank}", settings))


def test_machines_need_no_shared_disk(server, tmp_path):
    spawn_for_all_world_sizes(_on_separate_disks, [2], [tmp_path, server.environment])
    alone = run_training(tiny_args(tmp_path / "alone", {"lora.enable": False}, packs_per_step=2))
    assert_same_run(tmp_path / "new-0", alone, tolerance=1e-3)


def test_a_failed_request_is_repeated_and_not_its_whole_file(server, tmp_path):
    content = random.Random(0).randbytes(11 * 5 * 2**20)
    (tmp_path / "shard").write_bytes(content)
    faults = itertools.cycle([None, 500, *[None] * 9, 500, *[None] * 8])  # one in ten
    with FlakyProxy(server, faults.__next__) as proxy, patch.dict(os.environ, proxy.environment):
        store = Store("s3://runs/flaky")
        store.check_access()
        store.waits = ()  # no second try of the file
        store.fs.put_file = partial(store.fs.put_file, chunksize=5 * 2**20)  # S3's smallest parts
        store.upload(1, tmp_path, ["shard"])
        assert store.fs.cat_file(f"{store.place(1)}/shard") == content
    parts = [fault for _, path, fault in proxy.requests if "partNumber" in path]
    assert parts.count(None) == 11 and 500 in parts


def test_the_server_stops_in_mid_upload(server, tmp_path, unbroken, caplog, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    url, plain = "s3://runs/outage", Store.upload
    args = tiny_args(tmp_path / "run", ckpt_store=url, num_ckpt_keep=1)
    stop_at(1, args)

    def upload(store, step, folder, names):
        plain(store, step, folder, names[:2])
        server.stop()
        store.waits, store.fs.retries = (0,), 1
        plain(store, step, folder, names[2:])

    with patch.object(Store, "upload", upload), pytest.raises(UserError, match="but the upload failed"):
        run_training(args)
    assert "Trying again" in caplog.text and steps_saved(tmp_path / "run") == [1, 3]
    server.start()
    assert Store(url).steps() == [1]
    # Only reading from here on: SeaweedFS holds writes back for 15 seconds after it starts.
    assert_identical(run_training(tiny_args(tmp_path / "new", {"resume.path": url})), unbroken)
    assert_identical(tmp_path / "run", unbroken)
