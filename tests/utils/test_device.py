import pytest
import torch

from medseg_networks.utils import device
from medseg_networks.utils.device import best_device, get_free_memory, select_dtype
from tests.helpers import assert_user_error


@pytest.mark.parametrize(("generation", "dtype"), [(6, torch.float32), (7, torch.float16), (9, torch.bfloat16)])
def test_a_gpu_gets_the_format_of_its_generation(monkeypatch, generation, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    assert select_dtype(torch.device("cuda")) == dtype


@pytest.mark.parametrize("native", [True, False])
def test_a_cpu_gets_bf16_only_with_the_instructions(monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    assert select_dtype(torch.device("cpu")) == (torch.bfloat16 if native else torch.float32)


def test_unknown_precision_is_rejected():
    with assert_user_error("'auto', 'bf16', 'fp16', 'fp32'"):
        select_dtype(torch.device("cpu"), "half")


def test_gpu_without_kernels_falls_back_to_the_cpu(monkeypatch, caplog):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))
    assert best_device() == torch.device("cuda")
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    monkeypatch.setattr(device.logger, "handlers", [caplog.handler])
    assert best_device() == torch.device("cpu")
    assert "Tesla V100 (compute capability 7.0)" in caplog.text


def test_free_memory_excludes_graph_pools_and_other_devices(monkeypatch):
    segments = [
        {"device": index, "segment_pool_id": pool, "total_size": size, "active_size": 10}
        for index, pool, size in [(1, (0, 0), 30), (1, (0, 1), 500), (0, (0, 0), 700)]
    ]
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: segments)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1000, 9000))
    assert get_free_memory(torch.device("cuda:1")) == 1020
