import json
import os
import re
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import psutil
import pytest
import torch

from helpers import free_port, write_images
from utils.base.errors import UserError
from utils.batching.batches import _Parcel
from utils.device import (
    GPUMemoryMonitor,
    allowing_tf32,
    check_gpu_usage,
    check_scaling,
    get_device,
    get_free_gpu,
    move_to_device,
)

# The real pynvml binding talks to the stub driver. Only torch's view of the cards is made up:
# CUDA index i is the card at position i of CARDS, as if CUDA_VISIBLE_DEVICES listed them.
PRELUDE = """
import ctypes, json, logging, os, sys, time, types, torch
driver = ctypes.CDLL(os.environ["STUB"])
cards = os.environ["CARDS"]
torch.cuda.is_available = lambda: True
torch.cuda.device_count = lambda: len(cards)
torch.cuda.get_device_properties = lambda i: types.SimpleNamespace(uuid=f"card{cards[i]}")
torch.cuda.set_device = lambda i: None
logging.basicConfig(level=logging.INFO)
from utils.device import *
"""
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines without a GPU")


@pytest.fixture
def with_cards(project, tmp_path, stub_driver):
    def start(code, cards, **settings):
        script = project.write(f"probe{abs(hash(code))}.py", PRELUDE + code)
        env = {"STUB": str(stub_driver), "CARDS": cards, "STUB_FREE": "2958", "HOME": str(tmp_path)}
        return project.start(script, env=env | settings)

    return start


def test_cards_are_matched_by_uuid_and_busy_ones_passed_over(with_cards):
    code = """
with GPUMemoryMonitor() as monitor:
    first = monitor.get_device_mem_info(0)
answer = [check_gpu_usage(), get_free_gpu(9), str(get_device()), str(get_device(1)), first]
print(json.dumps([*answer, ctypes.c_int.in_dll(driver, "open_sessions").value]))
"""
    result = with_cards(code, "324", STUB_BUSY="2", STUB_PID=str(os.getpid())).wait()
    first = {"total": 10, "used": 5, "free": 5}
    assert json.loads(result.out) == [[5, 9, 8], [2, 0, 1], "cuda:2", "cuda:1", first, 0]
    assert (
        f"cuda:1 is busy with {psutil.Process().name()} of {psutil.Process().username()}"
        in result.err
    )


@pytest.mark.parametrize("code", ["3", "4", "999"])  # NotSupported, NoPermission, Unknown
def test_a_failing_query_ends_nothing(with_cards, code):
    result = with_cards("print(check_gpu_usage(), get_device())", "12", STUB_FAIL=code).wait()
    assert result.out == "[None, None] cuda:0\n"


def test_an_absent_card_is_an_error(with_cards):
    assert "there is no cuda:2" in with_cards("get_device('cuda:2')", "12").wait(1).err


def test_runs_started_together_share_out_the_cards(with_cards):
    runs = [
        with_cards(f"print(get_device(), flush=True); time.sleep(9{i})", "12") for i in range(4)
    ]
    chosen = [run.until(lambda run=run: run.out.endswith("\n")).out.strip() for run in runs]
    assert sorted(chosen) == ["cuda:0", "cuda:0", "cuda:1", "cuda:1"]


def test_the_memory_record_has_the_allocator_and_the_card(with_cards):
    code = """
torch.cuda.is_initialized, torch.cuda.current_device = lambda: True, lambda: 1
torch.cuda.reset_peak_memory_stats = torch.cuda.memory_reserved = lambda i: 0
torch.cuda.memory_allocated, torch.cuda.max_memory_allocated = lambda i: 2**20, lambda i: 2**30
from utils.memory_recorder import MemoryRecorder
with MemoryRecorder("record") as recorder:
    recorder.record("mark")
print(recorder.peak["torch_gpu_mib"], recorder.peak["gpu_mib"])
"""
    assert with_cards(code, "03").wait().out == "1024.0 5120.0\n"


@no_gpu
def test_without_a_driver():
    assert (get_free_gpu(), check_gpu_usage(), get_device("cpu").type) == ([], [], "cpu")
    monitor = GPUMemoryMonitor()
    assert (monitor.get_memory_info(), monitor.get_device_mem_info()) == ([], None)
    for name in (0, np.int64(0), "cuda", "cuda:1", "gpu", -1):
        with pytest.raises(UserError, match="device="):
            get_device(name)


def test_move_to_device_keeps_containers():
    @dataclass(frozen=True)
    class Box:
        value: object

    tensor = torch.ones(1)
    pair = namedtuple("Pair", "value other")(tensor, "text")
    mappings = [kind({0: tensor}) for kind in (dict, OrderedDict, UserDict, MappingProxyType)]
    sample = [(tensor,), [tensor], pair, *mappings, defaultdict(list, {0: tensor})]
    *moved, box, empty = move_to_device([*sample, Box(tensor), []], "meta")
    assert [type(item) for item in moved] == [type(item) for item in sample]
    assert all(item[0].is_meta for item in moved) and box.value.is_meta and empty == []
    assert not any(item[0].is_meta for item in sample)
    packed = move_to_device(torch.nn.utils.rnn.pack_sequence([tensor]), "meta")
    assert packed.data.is_meta and packed.batch_sizes.is_cpu


def test_a_process_keeps_its_card(with_cards):
    code = "print(get_device()); os.environ['STUB_FREE'] = '9100'; print(get_device())"
    assert with_cards(code, "12").wait().out == "cuda:1\ncuda:1\n"


def test_a_card_that_torch_does_not_see_is_named(with_cards):
    code = "torch.cuda.is_available = lambda: False; print(get_device())"
    result = with_cards(code, "", STUB_CUDA="12040", STUB_SM="80").wait()
    assert result.out == "cpu\n" and "sees 4 GPU(s) and runs CUDA up to 12.4" in result.err
    assert "whl/cu126" in result.err
    builds = {
        "13000 70": "cu126",
        "13000 120": "cu130",
        "12080 120": "cu128",
        "0 80": "get-started",
    }
    for machine, build in builds.items():
        settings = dict(zip(("STUB_CUDA", "STUB_SM"), machine.split(), strict=True))
        assert build in with_cards(code, "", **settings).wait().err
    assert with_cards(code + " ", "", CUDA_VISIBLE_DEVICES="").wait().err == ""


def test_on_windows_a_window_is_no_job(with_cards):
    code = "sys.platform = 'win32'; print(GPUMemoryMonitor().other_jobs(0))"
    code = f"GPUMemoryMonitor(); {code}"  # loads the driver as this system does
    assert with_cards(code, "1", STUB_BUSY="1", STUB_PID="1").wait().out == "[]\n"


def test_two_ranks_on_one_card_are_refused(with_cards):
    code = "from utils.training.distributed import join; join(); check_own_cards(get_device())"
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    ranks = [with_cards(code + " " * n, "1", RANK=str(n), **env) for n in (0, 1)]
    assert all("two processes are on one GPU" in rank.wait(None).err for rank in ranks)


def test_what_mps_cannot_do(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    torch.use_deterministic_algorithms(True)
    try:
        mps = get_device("mps")
        assert torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    fused = torch.optim.AdamW([torch.ones(1, requires_grad=True)], fused=True)
    check_scaling(mps, [fused, torch.GradScaler("cpu", enabled=False)])
    with pytest.raises(UserError, match="optimizer.fused=false"):
        check_scaling(mps, [fused, torch.GradScaler("cpu")])


def test_tf32_lasts_for_one_job():
    with allowing_tf32(True):
        assert torch.backends.cuda.matmul.allow_tf32
    with allowing_tf32(False):
        assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.skipif(torch.__version__ < "2.9", reason="has no fp32_precision")
def test_tf32_reaches_predictions_and_gives_way_to_the_scripts_own_precision(project):
    say = "print('tf32', __import__('torch').backends.cuda.matmul.fp32_precision)"
    project.edit(
        "models/mlp.py", "        return self.head", f"        {say}\n        return self.head"
    )
    project.train("run", "max_steps=1", "tf32=true")
    write_images(project / "new", 1)
    for command in (["eval.py", "run"], ["predict.py", "run", "new"]):
        assert set(re.findall(r"tf32 (\w+)", project.run(*command).out)) == {"tf32"}
    own = 'torch.backends.cuda.matmul.fp32_precision = "tf32"'
    project.patch("import torch\n", f"import torch\n{own}\n")
    project.train("own", "max_steps=1", "tf32=true")


def test_an_expanded_tensor_is_pinned_with_sound_strides(monkeypatch):
    def keeping_strides(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride()).copy_(tensor)

    monkeypatch.setattr(torch.Tensor, "pin_memory", keeping_strides)
    images = torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last)
    mask, pinned = _Parcel([torch.ones(1).expand(5), images]).pin_memory().content
    assert mask.tolist() == [1] * 5 and pinned.stride() == images.stride()
